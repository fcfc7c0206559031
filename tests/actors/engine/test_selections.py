"""Indices, `match` and `box`, from a request to its positions. The reference is held to the same rows."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.tiny import build, picture
from tests.tiny.tokenizer import byte_tokenizer
from tests.tiny.videos import pan
from vlmtap.actors.engine.selection import PointPositions, candidates, select
from vlmtap.actors.planning.plan import plan_engine
from vlmtap.actors.preprocess.layout import PromptLayout
from vlmtap.actors.preprocess.prompt_processor import PromptProcessor
from vlmtap.actors.preprocess.text_matches import find_matches
from vlmtap.actors.protocol import space_of
from vlmtap.errors import BadRequestError
from vlmtap.taps.parser import parse_tap
from vlmtap.types.request import Embeddings, ImageSlot, Message, Request, Video
from vlmtap.types.settings import EngineSettings
from vlmtap.verify import Reference
from vlmtap.verify.text_matches import matching_tokens

WIDE, TALL = picture(230, 97, 1), picture(75, 200, 2)
BOXES = ["box[0,0,0.5,0.5]", "box[0.5,0,1,1]", "box[0.13,0.31,0.58,0.97]", "box[0,0,1,1]"]
PAN_AND_SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 32}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda family: str(build(family, tmp_path_factory.mktemp(family))))


def request_for(taps, images, text="A cat?"):
    return Request(
        "row", (Message("user", (*[ImageSlot()] * len(images), text)),), tuple(images), tuple(taps)
    )


def planned(model, arguments=None):
    settings = EngineSettings(model=model, dtype="float32", processor_args=arguments or {})
    plan = plan_engine(settings, None, False, gpu=False)
    return plan.info.catalog, PromptProcessor(plan)


def selected(catalog, prompt_processor, request):
    layout = prompt_processor.prepare(request).layout
    return {
        bound.column.name: select(
            bound.tap.selections, PointPositions.of(layout, space_of(bound.point.name), "0:row")
        ).tolist()
        for bound in catalog.bind(request.taps)
    }


def assert_agree(model, arguments, requests_images):
    taps = [f"{point}:{box}" for point in ("vision.0", "projector", "image_embeds", "embed") for box in BOXES]
    taps += ['embed:match["cat"]', "embed:image/1,2,-1"]
    (catalog, prompt_processor), reference = planned(model, arguments), Reference(model, "float32", arguments)
    for images in requests_images:
        request = request_for(taps, images)
        expected = reference.extract(request, catalog.bind(taps)).positions
        assert selected(catalog, prompt_processor, request) == {n: x.tolist() for n, x in expected.items()}
        assert len(expected["embed_match_cat"]) and bool(len(expected["embed_box_0_0_1_1"])) == bool(images)


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        ("llava", {}),
        ("llava", {"size": {"shortest_edge": 400}}),
        ("llava_siglip", {}),
        ("llava_next", {}),
        ("llava_onevision", {}),
        ("internvl_hf", {}),
        ("idefics3", {}),
        ("idefics3", {"do_image_splitting": False}),
        ("qwen2_5_vl", {}),
        ("mistral3", {}),
        ("gemma3", PAN_AND_SCAN),
        ("gemma4", {}),
    ],
)
def test_a_box_selects_the_rows_that_the_reference_measures(checkpoint, family, arguments):
    assert_agree(checkpoint(family), arguments, [[WIDE], [TALL, WIDE], []])


def test_a_box_leaves_out_the_padding_of_a_square(tmp_path):
    model = str(build("llava", tmp_path, layers=1))
    processor = transformers.AutoProcessor.from_pretrained(model)
    sizes = {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}}
    processor.image_processor = transformers.LlavaImageProcessor(**sizes, do_pad=True)
    processor.save_pretrained(model)
    assert_agree(model, {}, [[WIDE]])
    # The picture fills the middle 12 of 24 rows of patches.
    request = request_for(["x=projector:box[0,0,1,0.5]"], [picture(200, 100)])
    assert selected(*planned(model), request)["x"] == list(range(6 * 24, 12 * 24))


def test_a_box_is_a_part_of_the_picture_and_not_of_its_crop(checkpoint):
    # The crop is the middle half of the picture, so the left 3/8 hold 6 of its 24 columns.
    taps = ["x=projector:box[0,0,0.375,1]", "gone=projector:box[0,0,0.25,1]"]
    rows = selected(*planned(checkpoint("llava")), request_for(taps, [picture(200, 100)]))
    assert rows == {"x": [row for row in range(576) if row % 24 < 6], "gone": []}


@pytest.mark.parametrize("family", ["qwen2_5_vl", "llava_onevision", "internvl_hf"])
def test_a_box_selects_from_every_frame_of_a_video(checkpoint, family):
    assert_agree(checkpoint(family), {}, [[Video(pan(4), frames=4)]])


def test_a_box_of_embeddings_is_refused(checkpoint):
    request = request_for(["final:box[0,0,1,1]"], [Embeddings(torch.ones(4, 256), "after_projector", (2, 2))])
    with pytest.raises(BadRequestError, match="box needs the picture"):
        selected(*planned(checkpoint("llava")), request)


def test_the_references_heads_are_the_columns_that_the_ranks_are_given(checkpoint):
    taps = [
        "layer.1.q+heads[3,0]",
        "layer.1.k:all+heads[-1..]",
        "layer.1.z+heads[1]",
        "layer.1.attention+heads[2]",
    ]
    catalog, reference = planned(checkpoint("llama"))[0], Reference(checkpoint("llama"), "float32")
    bound = catalog.bind(taps)
    as_columns = [replace(one, tap=replace(one.tap, ops=one.ops)) for one in bound]
    assert {op.name for one in bound for op in one.ops} == {"cols"}
    got, expected = (reference.extract(request_for(taps, []), some).features for some in (bound, as_columns))
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def sentencepiece_like():
    """A tokenizer that writes a space as ▁, falls back to bytes, and strips the first space on decoding."""
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"acts", "▁c", "▁ca", "▁cat"]
    merges = [("▁", "c"), ("▁c", "a"), ("▁ca", "t")]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("make_tokenizer", [byte_tokenizer, sentencepiece_like])
@pytest.mark.parametrize(
    ("prompt", "text", "spelled"),
    [
        ("cat, a cat. cats scat Cat", "cat", "cat cat"),
        ("It is a red cat", "red cat", "red cat"),
        ("a café x", "cafe\u0301", "café"),
        ("这是一只猫吗", "猫", "猫"),
        ("a 🐈🐕 b", "🐕", "🐕"),
        ("a.b axb", "a.b", "a.b"),
        ("17 7 71", "7", "7"),
        ("a dog", "cat", ""),
    ],
)
def test_match_finds_whole_words(make_tokenizer, prompt, text, spelled):
    tokenizer = make_tokenizer()
    ids = [5, 5, *tokenizer.encode(prompt, add_special_tokens=False)]
    found = find_matches([text], ids, np.array([0, 1]), tokenizer)[text].tolist()
    assert tokenizer.decode([ids[position] for position in found]).strip() == spelled
    assert set(found) == matching_tokens(text, ids, {0, 1}, tokenizer)


@pytest.mark.parametrize(
    ("tokens", "generated", "cause"),
    [
        ("5", 0, "use 0 to 4"),
        ("-6", 0, "-6 is out of range"),
        ("generated/0,3", 3, "only 3 rows"),
        ("3,-3", 0, "order"),
    ],
)
def test_an_index_that_no_row_can_have_is_refused(tokens, generated, cause):
    rows = PointPositions.of(PromptLayout([0] * 5, (), np.arange(0), np.arange(0)), "tokens", "")
    with pytest.raises(BadRequestError, match=cause):
        candidates(parse_tap(f"final:{tokens}").selections, rows, generated)
    assert not len(candidates(parse_tap(f"final:image/{tokens}").selections, rows, generated)[0])
