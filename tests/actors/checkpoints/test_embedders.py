"""How an embedding checkpoint is recognised, and the prompt that it then gets."""

import json
import shutil

import PIL.Image
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests.engine.harness import ask
from tests.tiny import build, picture
from tests.tiny.embedders import colqwen2
from vlmtap.actors.planning.plan import plan_engine
from vlmtap.actors.preprocess.prompt_processor import PromptProcessor
from vlmtap.errors import BadRequestError
from vlmtap.types.embedding import as_query
from vlmtap.types.recipe import ResizeRule
from vlmtap.types.request import ImageSlot, Message, Request, Video
from vlmtap.types.settings import DEFAULT_PROMPT, EngineSettings
from vlmtap.verify.reference import Reference

IMAGE = picture(56, 56)
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
GME = (
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n<|endoftext|>"
)
E5 = (
    "<s><|start_header_id|>user<|end_header_id|>\n\n{} in one word: "
    "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n \n"
)
QWEN3 = "SYSTEM: Represent the user's input.\nUSER: {}\nASSISTANT:"


def planned(folder, **settings):
    return plan_engine(EngineSettings(model=str(folder), **settings), None, False, gpu=False)


def seen(plan, *images, tap="embedding", **asked):
    """The prompt, with one placeholder for an image."""
    prompt_processor = PromptProcessor(plan)
    layout = prompt_processor.prepare(ask([tap], *images, **asked)).layout
    kept = [token for at, token in enumerate(layout.token_ids) if at not in layout.image_positions[1:]]
    return prompt_processor.tokenizer.decode(kept)


@pytest.mark.parametrize(
    ("family", "name", "of_text", "of_image"),
    [
        ("qwen3_vl", "Qwen3-VL-Embedding-2B", QWEN3.format("a {cat}"), QWEN3.format(f"{QWEN_IMAGE}\n")),
        ("qwen2_vl", "gme-Qwen2-VL-2B-Instruct", GME.format("a {cat}"), GME.format(QWEN_IMAGE)),
        (
            "llava_next",
            "e5-v",
            E5.format("a {cat}\nSummary above sentence"),
            E5.format("<image>\nSummary above image"),
        ),
        (
            "qwen2_vl",
            "VLM2Vec-V2.0",
            "Find me an everyday image that matches the given caption: a {cat}",
            "<|image_pad|> Represent the given image.",
        ),
    ],
    ids=["qwen3", "gme", "e5", "vlm2vec"],
)
def test_known_by_name(family, name, of_text, of_image, tmp_path):
    plan = planned(build(family, tmp_path / name, layers=1))
    assert plan.info.default_taps == ("embedding",)
    assert (seen(plan, prompt="a {cat}"), seen(plan, IMAGE, prompt=DEFAULT_PROMPT)) == (of_text, of_image)
    assert seen(plan, prompt="a cat", tap="final:last").endswith("USER: a cat\nASSISTANT:")
    assert "embedding" in plan.info.catalog.recorded(["embedding"], (), {})
    assert not plan.info.catalog.recorded(["final:last"], (), {})
    with pytest.raises(BadRequestError, match="one user turn"):
        seen(plan, answer="Yes")
    with pytest.raises(BadRequestError, match="is one vector"):
        plan.info.catalog.bind(["embedding:image"])


@pytest.fixture(scope="module")
def text_model(tmp_path_factory):
    return build("qwen3", tmp_path_factory.mktemp("model"), layers=1)


def with_modules(model, folder, files):
    """As sentence-transformers saved them before its version 5."""
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    defaults = {
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()
        ],
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True},
        "config_sentence_transformers.json": {"prompts": {"query": "Query: ", "document": ""}},
        "sentence_bert_config.json": {"max_seq_length": 20, "do_lower_case": False},
    }
    (shutil.copytree(model, folder) / "1_Pooling").mkdir()
    for name, content in (defaults | files).items():
        if content is not None:
            (folder / name).write_text(json.dumps(content))
    return planned(folder)


def test_an_older_module_list(text_model, tmp_path):
    plan = with_modules(text_model, tmp_path / "model", {})
    assert (plan.info.default_taps, plan.info.catalog.embedding.tap) == (("embedding",), "final:last")
    assert [seen(plan, prompt="a cat", tap=tap) for tap in ("embedding", "embedding.query")] == [
        "a cat",
        "Query: a cat",
    ]
    with pytest.raises(BadRequestError, match="at most 20 tokens"):
        seen(plan, prompt="x" * 21)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"1_Pooling/config.json": {"pooling_mode": "weightedmean"}}, "pools by weightedmean"),
        ({"1_Pooling/config.json": {"pooling_mode": "mean", "include_prompt": False}}, "include_prompt"),
        ({"sentence_bert_config.json": {"do_lower_case": True}}, "do_lower_case"),
        ({"modules.json": [{"path": "", "type": "own.Transformer"}]}, "its modules are own.Transformer"),
        ({"modules.json": {"a": 1}}, "damaged"),
        ({"1_Pooling/config.json": None}, "lacks 1_Pooling/config.json"),
        ({"1_Pooling/config.json": {"pooling_mode_mean_tokens": False}}, "names no pooling mode"),
    ],
)
def test_what_is_not_followed_refuses_only_the_embedding(text_model, tmp_path, files, cause):
    plan = with_modules(text_model, tmp_path / "model", files)
    assert plan.info.default_taps == ("embedding",)
    with pytest.raises(BadRequestError, match=cause):
        plan.info.catalog.bind(["embedding"])


@pytest.mark.parametrize(
    ("family", "architecture", "head", "padding"),
    [
        ("qwen2_5_vl", "ColQwen2_5", "custom_text_proj", "<|endoftext|>"),
        ("idefics3", "ColIdefics3", "linear", "<end_of_utterance>"),
    ],
)
def test_colpali_engine_s_checkpoints(family, architecture, head, padding, tmp_path):
    folder = build(family, tmp_path, layers=1)
    weights = {
        key: one for key, one in load_file(folder / "model.safetensors").items() if "lm_head" not in key
    }
    save_file(
        weights | {f"{head}.weight": next(iter(weights.values())).new_ones(16, 256)},
        folder / "model.safetensors",
    )
    config = hf.AutoConfig.from_pretrained(folder)
    config.architectures = [architecture]
    config.save_pretrained(folder)
    plan = planned(folder)
    assert "lacks lm_head" in plan.source.materialise()
    (bound,) = plan.info.catalog.bind(plan.info.default_taps)
    assert (bound.column.name, bound.column.width, bound.column.one_row) == ("embedding", 16, False)
    assert seen(plan, prompt="a cat") == "a cat" + 10 * padding
    assert "Describe the image." in seen(plan, IMAGE, prompt=DEFAULT_PROMPT)
    with pytest.raises(BadRequestError, match="no document that is a text alone"):
        seen(plan, tap="embedding.document")


@pytest.mark.parametrize(
    ("prompts", "expected"),
    [({"query": "Q: ", "document": ""}, ["Q: a", "a"]), ({"all": "A: "}, ["A: a", "A: a"])],
)
def test_the_default_prompt_serves_only_where_no_role_has_one(text_model, tmp_path, prompts, expected):
    settings = {"prompts": prompts, "default_prompt_name": next(iter(prompts))}
    plan = with_modules(text_model, tmp_path / "model", {"config_sentence_transformers.json": settings})
    assert [seen(plan, prompt="a", tap=f"embedding.{role}") for role in ("query", "document")] == expected


@pytest.mark.parametrize(
    ("stored", "query"),
    [
        ("embedding:image", "embedding.query:all"),
        ("embedding:3,7", "embedding.query:all"),
        ("embedding:image/last", "embedding.query:last"),
        ("embedding:7", "embedding.query:7"),
        ("final:image", "final:image"),
    ],
)
def test_a_query_keeps_all_its_token_vectors_or_the_same_one(stored, query):
    assert as_query(stored) == query


def prepared(plan, *images, tap="embedding"):
    return PromptProcessor(plan).prepare(ask([tap], *images, prompt=DEFAULT_PROMPT))


@pytest.mark.parametrize(
    ("resizing", "size", "expected"),
    [
        (ResizeRule(32, 4, 1800), (640, 427), (640, 416)),
        (ResizeRule(32, 4, 1800), (4000, 3000), (1536, 1152)),
        (ResizeRule(32, 4, 1800), (20, 30), (64, 96)),
        (ResizeRule(28, 4, 16384), (1000, 10), (1008, 28)),
    ],
)
def test_sizes_are_those_of_qwen_vl_utils(resizing, size, expected):
    assert resizing.size_for(*size) == expected


@pytest.mark.parametrize(
    ("family", "name", "first", "tokens"),
    [
        ("qwen3_vl", "Qwen3-VL-Embedding-2B", (96, 64), 6),
        # Resized once, to at least 256 tokens, it would have 21 by 13 of them.
        ("qwen2_vl", "gme-Qwen2-VL-2B-Instruct", (112, 56), 23 * 12),
    ],
    ids=["qwen3", "gme"],
)
def test_an_image_is_resized_with_pillow_first(family, name, first, tokens, tmp_path):
    folder, image = build(family, tmp_path / name, layers=1), picture(101, 62, seed=1)
    plan = planned(folder)
    (got,) = prepared(plan, image).images
    processor = hf.AutoImageProcessor.from_pretrained(folder)
    expected = processor(
        PIL.Image.fromarray(image).resize(first),
        return_tensors="pt",
        **plan.info.catalog.embedding.processor_args,
    )
    assert got.layout.count("image_embeds") == tokens
    assert torch.equal(got.inputs["pixel_values"], expected["pixel_values"])

    own = planned(folder, processor_args={"size": {"shortest_edge": 50_000, "longest_edge": 90_000}})
    (got,), (plain,) = (prepared(own, image, tap=tap).images for tap in ("embedding", "final"))
    assert torch.equal(got.inputs["pixel_values"], plain.inputs["pixel_values"])


def test_vlm2vec_gives_an_image_at_most_1280_tokens(tmp_path):
    plan = planned(build("qwen2_vl", tmp_path / "VLM2Vec-V2.0", layers=1))
    assert len(prepared(plan, picture(1200, 1200)).layout.image_positions) == 35 * 35


def test_qwen3_vl_embedding_orders_and_limits_its_input(tmp_path):
    prompt_processor = PromptProcessor(
        planned(build("qwen3_vl", tmp_path / "Qwen3-VL-Embedding-2B", layers=1))
    )

    def text(instruction, *parts, images=()):
        turns = (Message("system", (instruction,)), Message("user", parts))
        layout = prompt_processor.prepare(Request("a", turns, images, ("embedding",))).layout
        return prompt_processor.tokenizer.decode(layout.token_ids)

    assert text("Find cats ", "a").startswith("SYSTEM: Find cats.\n")
    assert text("Is it a cat?", "a").startswith("SYSTEM: Is it a cat?\n")
    assert text("", "a", ImageSlot(), images=(IMAGE,)) == text("", ImageSlot(), "a", images=(IMAGE,))
    with pytest.raises(BadRequestError, match="at most 8192 tokens"):
        text("", "\x01" * 8192)
    with pytest.raises(BadRequestError, match="one frame a second"):
        text("", ImageSlot(), images=(Video(b"not read"),))


@torch.no_grad()
def test_colqwen2_keeps_the_positions_of_an_image(tmp_path):
    checkpoint, theirs, processor = colqwen2(tmp_path)
    plan, page = planned(checkpoint), picture(120, 90)
    plan.source.materialise()
    request = ask(["embedding"], page, prompt=DEFAULT_PROMPT)
    reference = Reference(plan.checkpoint, "float32", heads=plan.settings.heads)
    got = reference.extract(request, plan.info.catalog.bind(request.taps)).features["embedding"]

    inputs = processor(images=[PIL.Image.fromarray(page)])
    kinds = (inputs["input_ids"] == processor.image_token_id).int()
    flat = theirs(**inputs).embeddings[0]
    positions, _ = theirs.vlm.get_rope_index(inputs["input_ids"], kinds, inputs["image_grid_thw"])
    torch.testing.assert_close(got, theirs(**inputs, position_ids=positions).embeddings[0], atol=1e-4, rtol=0)
    assert (got - flat).abs().max() > 1e-2
