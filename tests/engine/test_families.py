"""Each family against transformers, on square, wide and tall images in one batch."""

from dataclasses import replace

import pytest
import torch

from tests.engine.harness import ask, running_engine
from tests.tiny import TEXT_ONLY, build, picture
from vlmtap.actors.families import VisionFamily
from vlmtap.errors import BadRequestError

pytestmark = pytest.mark.engine

DECODER_TAPS = [
    "embed:all",
    "layer.0:all",
    "layer.2:all",
    "layer.1.k:all",
    "layer.1.mlp_act:all",
    "final:all",
    "layer.1.attention[text]",
    "logprob:all",
    "layer.2:-3..+norm+logits+top3",
]
TOWER_TAPS = ["vision=vision.1", "vision.-1", "projector=projector", "embeds=image_embeds"]
IMAGES = [picture(120, 120, seed=1), picture(230, 70, seed=2), picture(70, 84 * 2, seed=3)]


def case(name, ranks=1, *marks):
    return pytest.param((name, ranks), id=f"{name}-{ranks}", marks=marks)


@pytest.fixture(
    scope="module",
    params=[
        case("llava_next"),
        case("internvl_hf", 2),
        case("idefics3", 1, pytest.mark.full),
        case("qwen2_5_vl", 2),
        case("qwen3"),
        *(
            case(name, 1, pytest.mark.full)
            for name in ("llava_siglip", "llava_onevision", "qwen2_vl", "qwen3_vl")
        ),
    ],
)
def model(request, tmp_path_factory):
    name, ranks = request.param
    checkpoint = build(name, tmp_path_factory.mktemp(name))
    with running_engine(
        checkpoint, tensor_parallel=ranks, engine_args={"max_num_batched_tokens": 256}
    ) as running:
        running.name = name
        yield running


def test_matches_transformers(model):
    requests = [ask([*DECODER_TAPS, "final:answer"], answer="Nothing."), ask(DECODER_TAPS, max_new_tokens=3)]
    if model.name in TEXT_ONLY:
        with pytest.raises(BadRequestError, match="text model"):
            model.extract(ask(["final"], IMAGES[0]))
    else:
        taps = DECODER_TAPS + TOWER_TAPS
        requests += [ask(taps, image, max_new_tokens=3) for image in IMAGES]
        requests += [ask(taps, *IMAGES[1:]), ask(["final:image:mean", "vision.0:patches/sample9"], IMAGES[1])]
        requests += [ask(taps, *IMAGES[1:], **tower_edits(model))]
    model.check(*requests)
    if isinstance(family := model.plan.load_family(), VisionFamily):
        check_tracing_and_feedback(model, family)


def tower_edits(model):
    rows = torch.randn(5, model.plan.info.catalog.points["vision.0"].width, generator=torch.manual_seed(0))
    edits = ["vision.0:patches/sample5+set[T]", "projector:3..9+scale[-2]", "layer.0:image+scale[3]"]
    return {"edits": edits, "tensors": {"T": rows}}


def check_tracing_and_feedback(model, family):
    request = ask(DECODER_TAPS, IMAGES[1], max_new_tokens=2)
    (record,) = model.extract(replace(request, taps=tuple(TOWER_TAPS)))
    # A row of the decoder's input that claims a patch must be the projector's row of that patch.
    projected = dict(
        zip(map(tuple, record.patches["projector"].tolist()), record.features["projector"], strict=True)
    )
    claims = [
        (tuple(patch), row)
        for patch, row in zip(record.patches["embeds"].tolist(), record.features["embeds"], strict=True)
        if patch[2] >= 0
    ]
    assert claims
    for patch, row in claims:
        assert torch.equal(row[: family.text_config.hidden_size], projected[patch])

    grid = None
    if model.name.startswith("qwen"):
        grid = tuple((record.patches["embeds"][-1, 2:] + 1).tolist())
    elif model.name == "idefics3":
        text = model.reference.processor.decode(record.prompt_token_ids)
        side = int(record.patches["embeds"][-1, 2]) + 1
        grid = (text.count("_col_1>") * side, text.count("<row_1_") * side)
    model.assert_feeds_back(request, grid)

    for size in [(1, 1), (1000, 1), (500, 3), (26, 28)]:
        odd = ask(["final"], picture(*size))
        if model.name.startswith("qwen") and size == (1000, 1):
            with pytest.raises(BadRequestError, match="aspect ratio"):
                model.extract(odd)
        else:
            model.check(odd)
