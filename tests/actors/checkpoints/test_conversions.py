"""Converted checkpoints, run by transformers, against the published models."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from sentencepiece import SentencePieceProcessor
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from tests.actors.checkpoints import builders, cases, references
from tests.actors.checkpoints.cases import IMAGES, QUESTION
from tests.actors.checkpoints.test_resolve import edit_config
from tests.engine.harness import ask
from vlmtap.actors.checkpoints.resolve import resolve_checkpoint
from vlmtap.actors.planning.plan import plan_engine
from vlmtap.actors.preprocess.prompt_processor import PromptProcessor
from vlmtap.types.request import Video
from vlmtap.types.settings import EngineSettings, ModelSettings

MISTRAL = {"architectures": ["LlavaMistralForCausalLM"], "model_type": "llava_mistral"}
CASES = {
    "v1.5": cases.original_llava,
    "linear-cls_patch": partial(
        cases.original_llava, mm_projector_type="linear", mm_vision_select_feature="cls_patch"
    ),
    "v1.6-mistral": partial(cases.original_llava, anyres=True, **MISTRAL),
    "internvl": cases.original_internvl,
    "internvl-internlm2": partial(cases.original_internvl, internlm2=True),
    "joined-clip-linear": cases.joined,
    "joined-siglip-mlp": partial(cases.joined, kind="siglip", linear=False),
}


def load(settings):
    checkpoint = resolve_checkpoint(ModelSettings(**settings))
    checkpoint.materialise()
    model, report = AutoModelForImageTextToText.from_pretrained(checkpoint.path, output_loading_info=True)
    assert not any(report.values()), report
    return model, AutoProcessor.from_pretrained(checkpoint.path)


def render(processor, *turns, system=None):
    messages = [{"role": ("user", "assistant")[i % 2], "content": turn} for i, turn in enumerate(turns)]
    messages[0]["content"] = [{"type": "image"}, {"type": "text", "text": turns[0]}]
    if system:
        messages.insert(0, {"role": "system", "content": system})
    return processor.apply_chat_template(messages, add_generation_prompt=True)


def assert_matches(model, processor, image, expected):
    inner, rows = model.model, {}
    encoder = inner.vision_tower.encoder
    modules = {
        "vision.1": (encoder.layer if model.config.model_type == "internvl" else encoder.layers)[1],
        "projector": inner.multi_modal_projector,
        "layer.1": inner.language_model.layers[1],
        "final": inner.language_model.norm,
    }
    hooks = [
        module.register_forward_hook(
            lambda _, __, output, name=name: rows.update({name: output.flatten(0, 1)})
        )
        for name, module in modules.items()
    ]
    inputs = processor(images=[image], text=render(processor, QUESTION), return_tensors="pt")
    with torch.no_grad():
        model(**inputs)
    for hook in hooks:
        hook.remove()
    ids = inputs["input_ids"][0]
    assert ids[ids != model.config.image_token_id].tolist() == expected.text_ids
    assert len(ids) == expected.tokens
    torch.testing.assert_close(rows, expected.rows, atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_conversion_matches_the_published_model(case, tmp_path):
    settings, reference = CASES[case](tmp_path)
    model, processor = load(settings)
    for image in IMAGES:
        assert_matches(model, processor, image, reference(image, QUESTION))


@pytest.mark.parametrize("layout", ["original", "transformers"])
def test_a_projector_file_replaces_the_checkpoints(layout, tmp_path):
    settings, _ = cases.original_llava(tmp_path)
    if layout == "transformers":
        checkpoint = resolve_checkpoint(ModelSettings(**settings))
        checkpoint.materialise()
        settings = {"model": checkpoint.path}
    save_file(builders.projector_weights(linear=True), tmp_path / "projector.safetensors")
    model, processor = load(settings | {"projector": str(tmp_path / "projector.safetensors")})
    twin = builders.original_llava(tmp_path / "twin", tmp_path / "tower", mm_projector_type="linear")
    expected = references.original_llava(twin, tmp_path / "tower", IMAGES[1], QUESTION)
    assert_matches(model, processor, IMAGES[1], expected)


def test_the_image_token_is_never_generated(tmp_path):
    settings, _ = cases.original_llava(tmp_path)
    model, _ = load(settings)
    added = builders.SENTENCEPIECE_SIZE
    assert model.config.image_token_id == added
    assert resolve_checkpoint(ModelSettings(**settings)).suppress_tokens == (added,)
    states = torch.randn(5000, builders.WIDTH, generator=torch.Generator().manual_seed(0))
    assert (model.lm_head(states).argmax(-1) != added).all()


def test_text_around_images_tokenises_as_if_it_stood_alone(tmp_path):
    settings, _ = cases.original_llava(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(resolve_checkpoint(ModelSettings(**settings)).path)
    pieces = SentencePieceProcessor(f"{settings['model']}/tokenizer.model")

    @given(st.lists(st.text("What is\n?é", max_size=8), min_size=1, max_size=3))
    def check(chunks):
        expected = [pieces.bos_id(), *pieces.encode("A")]
        for chunk in chunks:
            expected += [tokenizer.image_token_id, *pieces.encode(chunk)]
        assert tokenizer.encode("<image>".join(["A", *chunks])) == expected

    check()


def test_internlm2_tokenises_like_sentencepiece(tmp_path):
    settings, _ = cases.original_internvl(tmp_path, internlm2=True)
    tokenizer = AutoTokenizer.from_pretrained(resolve_checkpoint(ModelSettings(**settings)).path)
    words = ["What", "the", "chat", " ", "\n", "?", "万", "<|im_end|>", "<img>"]

    @given(st.lists(st.sampled_from(words)).map("".join))
    def check(text):
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert ids == references.internlm2_ids(tmp_path / "model", text)
        assert tokenizer.decode(ids) == text

    check()


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (cases.original_llava, "S USER: <image>\nQ ASSISTANT: A</s>USER: R ASSISTANT:"),
        (
            partial(cases.original_llava, **MISTRAL),
            "[INST] <<SYS>>\nS\n<</SYS>>\n\n<image>\nQ [/INST] A </s>[INST] R [/INST]",
        ),
        (
            partial(cases.original_llava, architectures=["LlavaQwenForCausalLM"]),
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\n<image>\nQ<|im_end|>\n"
            "<|im_start|>assistant\nA<|im_end|>\n<|im_start|>user\nR<|im_end|>\n<|im_start|>assistant\n",
        ),
        (cases.tarsier, "S USER: <image>\nQ ASSISTANT: A</s>USER: R ASSISTANT: "),
        (cases.joined, "SYSTEM: S\nUSER: <image>\nQ\nASSISTANT: A</s>\nUSER: R\nASSISTANT:"),
    ],
    ids=["vicuna", "mistral", "qwen", "tarsier", "joined"],
)
def test_follow_up_turns_use_the_models_own_format(case, expected, tmp_path):
    settings, _ = case(tmp_path)
    processor = AutoProcessor.from_pretrained(resolve_checkpoint(ModelSettings(**settings)).path)
    assert render(processor, "Q", "A", "R", system="S") == expected


def converted(settings):
    return AutoProcessor.from_pretrained(resolve_checkpoint(ModelSettings(**settings)).path)


def user_turn(processor, *parts):
    """The text of one user turn. None stands for an image."""
    content = [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}])
    return re.search(r"(?s)(?:USER: |\[INST\] |user\n)(.*?)(?: \[/INST\]| |<\|im_end\|>\n)\Z", text)[1]


@pytest.mark.parametrize(
    "options", [{}, MISTRAL, {"architectures": ["LlavaQwenForCausalLM"]}], ids=["vicuna", "mistral", "qwen"]
)
def test_llava_moves_a_lone_image_to_the_front_of_its_turn(options, tmp_path):
    processor = converted(cases.original_llava(tmp_path, **options)[0])
    assert user_turn(processor, "Why?\n", None) == "<image>\nWhy?"
    assert user_turn(processor, " Is ", None, "red? ") == "<image>\nIs red?"
    assert user_turn(processor, None) == "<image>"
    assert user_turn(processor, "A", None, "B", None) == "A<image>\nB<image>\n"
    assert user_turn(processor, " Why?") == " Why?"


def test_tarsier_puts_no_line_break_between_frames(tmp_path):
    processor = converted(cases.tarsier(tmp_path)[0])
    assert user_turn(processor, None, None, None, "Why?") == "<image><image><image>\nWhy?"


def test_tarsier_on_yi_ends_an_answer_with_its_own_token(tmp_path):
    settings, _ = cases.tarsier(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(settings["model"])
    tokenizer.add_tokens(["<|endoftext|>"], special_tokens=True)
    tokenizer.save_pretrained(settings["model"])
    assert "ASSISTANT: A<|endoftext|>USER: R" in render(converted(settings), "Q", "A", "R")


def test_a_joined_model_without_a_template_talks_as_llava_does(tmp_path):
    settings, _ = cases.joined(tmp_path)
    assert "conversation_version" not in resolve_checkpoint(ModelSettings(**settings)).identity
    Path(settings["model"], "chat_template.jinja").unlink()
    assert "conversation_version" in resolve_checkpoint(ModelSettings(**settings)).identity
    assert render(converted(settings), "Q") == f"{references.VICUNA_SYSTEM} USER: <image>\nQ ASSISTANT:"


def test_internvl_takes_the_system_message_of_its_config(tmp_path):
    settings, _ = cases.original_internvl(tmp_path)
    assert "conversation_version" not in resolve_checkpoint(ModelSettings(**settings)).identity
    edit_config(settings, system_message="Be brief.")
    assert "conversation_version" in resolve_checkpoint(ModelSettings(**settings)).identity
    assert render(converted(settings), "Q").startswith("<|im_start|>system\nBe brief.<|im_end|>")


def test_internvl_has_a_place_for_a_video(tmp_path):
    settings, _ = cases.original_internvl(tmp_path)
    prompt_processor = PromptProcessor(plan_engine(EngineSettings(**settings), None, False, gpu=False))
    layout = prompt_processor.prepare(ask(["final"], Video((IMAGES[0],) * 2), prompt="Why?")).layout
    text = prompt_processor.tokenizer.decode(layout.token_ids).replace("<IMG_CONTEXT>", "")
    assert re.search(r"user\nFrame-?1: <img></img>\nFrame-?2: <img></img>\nWhy\?", text)


@pytest.mark.parametrize("case", [cases.original_llava, cases.tarsier, cases.original_internvl])
def test_a_conversion_of_the_first_release_is_not_reused(case, tmp_path, monkeypatch):
    settings = ModelSettings(**case(tmp_path)[0])
    with monkeypatch.context() as patch:
        patch.setattr("vlmtap.actors.checkpoints.cache._FORMAT", 1)
        Path(resolve_checkpoint(settings).path, "chat_template.jinja").write_text("stale")
    assert Path(resolve_checkpoint(settings).path, "chat_template.jinja").read_text() != "stale"
