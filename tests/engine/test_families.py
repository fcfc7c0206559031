"""Each family against transformers, on square, wide and tall images in one batch."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.harness import ask, running_engine
from tests.tiny import TEXT_ONLY, build, picture
from vlmtap.actors.families import VisionFamily
from vlmtap.errors import BadRequestError
from vlmtap.types.settings import EditSettings

pytestmark = [pytest.mark.engine, pytest.mark.gpu]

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

ODD_SIZES_LEFT_OUT = {
    "mistral3": [(1, 1), (26, 28), (1000, 1)],  # transformers fails on one token, and on no height.
    "glm4v": [(500, 3)],  # It has more tokens than these engines' steps.
}

OLDER = ("llava_siglip", "llava_next", "llava_onevision", "internvl_hf", "idefics3", "qwen2_vl", "qwen3_vl")
NEWER = ("qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "gemma4_moe", "mistral3", "glm4v")
IN_CI = [("llava_next", 1), ("internvl_hf", 2), ("qwen2_5_vl", 2), ("qwen3", 1), ("qwen3_vl_moe", 1)]
IN_CI += [("qwen3_5_moe", 1), ("gemma3", 1), ("gemma4_moe", 2), ("mistral3", 1), ("glm4v", 1)]
CASES = dict.fromkeys([*IN_CI, *product(OLDER, [1]), *product(NEWER, [1, 2])])


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(case, id="{}-{}".format(*case), marks=() if case in IN_CI else pytest.mark.full)
        for case in CASES
    ],
)
def model(request, tmp_path_factory):
    name, ranks = request.param
    checkpoint = build(name, tmp_path_factory.mktemp(name))
    with running_engine(
        checkpoint,
        tensor_parallel=ranks,
        dtype="auto",
        gpu_paths=name in NEWER,  # Their towers then take several images at once.
        # A short step cuts through images, and a longer one holds several of Gemma 4's.
        engine_args={"max_num_batched_tokens": 96 if name in NEWER and name != "gemma4_moe" else 256},
    ) as running:
        running.name = name
        yield running


def offered(model, taps):
    return [tap for tap in taps if tap.split(":")[0].split("[")[0] in model.plan.info.catalog.points]


def test_matches_transformers(model):
    in_decoder = offered(model, DECODER_TAPS)
    requests = [ask([*in_decoder, "final:answer"], answer="Nothing."), ask(in_decoder, max_new_tokens=3)]
    if model.name in TEXT_ONLY:
        with pytest.raises(BadRequestError, match="text model"):
            model.extract(ask(["final"], IMAGES[0]))
    else:
        taps = in_decoder + TOWER_TAPS
        requests += [ask(taps, image, max_new_tokens=3) for image in IMAGES]
        requests += [ask(taps, *IMAGES[1:]), ask(["final:image:mean", "vision.0:patches/sample9"], IMAGES[1])]
        requests += [ask(taps, *IMAGES[1:], **tower_edits(model))]
    if model.name.startswith("gemma4"):  # Its tower takes images with equally many patches as one batch.
        wide, tall, other = picture(230, 70, seed=4), picture(70, 230, seed=5), picture(230, 70, seed=6)
        requests += [ask([*taps, "vision.0.attention[sample9,each]:all"], wide, tall, IMAGES[0], other)]
    model.check(*requests)
    if isinstance(family := model.plan.load_family(), VisionFamily):
        check_tracing_and_feedback(model, family)


def test_every_point_and_every_edit(model):
    catalog, images = model.plan.info.catalog, IMAGES[1 : 1 if model.name in TEXT_ONLY else 2]
    paths = {name: path for path, name in catalog.aliases.items()}
    names = {point: point.name if point.listed else paths[point.name] for point in catalog.points.values()}
    taps = [f"{name}[all]" if point.is_attention else f"{name}:all" for point, name in names.items()]
    edits = [f"{name}:2..5+scale[0.7]" for point, name in names.items() if point.editable]
    model.check(ask(taps, *images), ask(["final:all"], *images, edits=edits))


def test_blocks_and_the_weights_of_each_query(model):
    points, images = model.plan.info.catalog.points, IMAGES[1 : 1 if model.name in TEXT_ONLY else 3]
    layers = [name for name, point in points.items() if point.is_attention and point.per_token]
    taps = ["final:all", *(f"{layer}[-4..,each]:all" for layer in layers)]
    taps += ["vision.0.attention[sample9,each]:all"] * bool(images)
    edits = [f"{layer}:prompt/sample12+block" for layer in layers]
    edits += [f"{layers[-1]}[generated]:prompt/-3..+heads[1]+block"]
    model.check(ask(taps, *images, max_new_tokens=3, edits=edits), ask(taps, *images, max_new_tokens=3))


def test_cache_hits_that_end_before_inside_and_after_an_image(model):
    images = () if model.name in TEXT_ONLY else IMAGES[:2]
    prompt = "What is the content of this image? " * 40
    (whole,) = model.check(ask(["final:all"], *images, prompt=prompt))
    before = model.stats()["cached_tokens"]
    for first in (20, 40, 70, 100, len(whole.prompt_token_ids) - 1):
        model.check(ask([f"final:{first}..", f"layer.1.attention[{first}..]"], *images, prompt=prompt))
    assert model.stats()["cached_tokens"] > before


def tower_edits(model):
    rows = torch.randn(5, model.plan.info.catalog.points["vision.0"].width, generator=torch.manual_seed(0))
    edits = ["vision.0:patches/sample5+set[T]", "projector:3..9+scale[-2]", "layer.0:image+scale[3]"]
    return {"edits": edits, "tensors": {"T": rows}}


def check_tracing_and_feedback(model, family):
    request = ask(offered(model, DECODER_TAPS), IMAGES[1], max_new_tokens=2)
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
    if model.name.startswith(("qwen", "glm", "mistral")):
        grid = tuple((record.patches["embeds"][-1, 2:] + 1).tolist())
    elif model.name == "idefics3":
        text = model.reference.processor.decode(record.prompt_token_ids)
        side = int(record.patches["embeds"][-1, 2]) + 1
        grid = (text.count("_col_1>") * side, text.count("<row_1_") * side)
    model.assert_feeds_back(request, grid)

    for size in [(1, 1), (1000, 1), (500, 3), (26, 28)]:
        odd = ask(["final"], picture(*size))
        if model.name.startswith(("qwen", "glm")) and size == (1000, 1):
            with pytest.raises(BadRequestError, match="aspect ratio"):
                model.extract(odd)
        elif size not in ODD_SIZES_LEFT_OUT.get(model.name, ()):
            model.check(odd)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "new_names"),
    [("qwen3_vl_moe", False), ("qwen3_5_moe", True), ("gemma3", True), ("gemma4_moe", True)],
)
def test_weights_in_the_other_layout_compiled_and_cut_short(name, new_names, tmp_path):
    """`build` saves Qwen3-VL's experts as transformers holds them, and the rest as the hub has it."""
    checkpoint = build(
        "qwen3_vl_moe_oblong" if name == "qwen3_vl_moe" else name, tmp_path, new_names=new_names
    )
    if name == "qwen3_vl_moe":
        weights = load_file(checkpoint / "model.safetensors")
        weights |= {key: one.mT.contiguous() for key, one in weights.items() if ".experts." in key}
        save_file(weights, checkpoint / "model.safetensors")
    taps = ["layer.2:all", "layer.1.attention[image]", "vision.1", *["layer.2.router:all"] * ("moe" in name)]
    edit = {"edits": ["layer.0.attn:image+scale[2]"]}
    settings = {
        "dtype": "auto",
        "engine_args": {"enforce_eager": False},
        "edit_settings": EditSettings(**edit),
    }
    with running_engine(checkpoint, taps=taps, **settings) as model:
        assert model.plan.load_scope.decoder_blocks == 3
        model.check(ask(taps, *IMAGES[:2]), ask(taps, IMAGES[2], **edit))


@pytest.mark.full
@pytest.mark.parametrize("tap", ["layer.0:all", "vision.1"])
@pytest.mark.parametrize("name", ["qwen3_5", "gemma4", "mistral3"])
def test_the_earliest_exits(name, tap, tmp_path):
    with running_engine(build(name, tmp_path), taps=[tap], dtype="auto") as model:
        model.check(*(ask([tap], image) for image in IMAGES))
