import hashlib
import json

import numpy as np
import PIL.Image
import pytest
import torch
from torch.testing import assert_close

from tests.tiny import FAMILIES, TEXT_ONLY, picture
from tests.verify.asking import ask
from vlmtap.errors import UsageError
from vlmtap.types.request import ImageSlot, Message
from vlmtap.verify import Reference

VISION_FAMILIES = [name for name in FAMILIES if name not in TEXT_ONLY]
WIDE, TALL = picture(230, 120, 1), picture(90, 200, 2)


def conversation(slots):
    return (
        Message("system", ("Describe",)),
        Message("user", (*slots[:1], "What is this? A cat?")),
        Message("assistant", ("A cat",)),
        Message("user", (*slots[1:], "and this")),
        Message("assistant", ("a dög",)),
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_conversation_gives_transformers_own_tokens_and_hidden_states(reference_of, family):
    reference = reference_of(family)
    images = [] if family in TEXT_ONLY else [WIDE, TALL]
    prompt = conversation([ImageSlot()] * len(images))
    record = ask(
        reference,
        "e=embed:all",
        "l=layer.2:all",
        "f=final:all",
        "a=final:answer",
        images=images,
        prompt=prompt,
    )

    pictures = map(PIL.Image.fromarray, images)

    def content(message):
        if not images:
            return message.content[0]
        return [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "image", "image": next(pictures)}
            for part in message.content
        ]

    turns = [{"role": message.role, "content": content(message)} for message in prompt]
    inputs = reference.processor.apply_chat_template(
        turns, tokenize=True, return_dict=True, return_tensors="pt"
    )
    with torch.no_grad():
        states = reference.model(**inputs, output_hidden_states=True).hidden_states
    assert record.prompt_token_ids == inputs["input_ids"][0].tolist()
    for name, index in [("e", 0), ("l", 3), ("f", 4)]:
        assert_close(record.features[name], states[index][0])
    assert reference.processor.decode(record.token_ids("a")) == " A cat</s> a dög</s>"


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_token_ids_with_one_placeholder_per_image_equal_the_raw_text(reference_of, family):
    reference = reference_of(family)
    slot = reference.processor.image_token
    if family.startswith("qwen"):
        slot = f"<|vision_start|>{slot}<|vision_end|>"
    text = f"A {slot} cat {slot} is"
    by_text, by_ids = (
        ask(reference, "final:all", images=[WIDE, TALL], prompt=prompt)
        for prompt in (text, reference.processor.tokenizer.encode(text))
    )
    assert by_ids.prompt_token_ids == by_text.prompt_token_ids
    assert_close(by_ids.features, by_text.features)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_image_points(reference_of, family):
    taps = "v=vision.1", "c=vision.1:cls", "p=projector", "i=image_embeds", "ip=image_embeds:patches"
    parts = [f"{part}=vision.1.{part}" for part in ("norm1", "attn", "norm2", "mlp")]
    record = ask(reference_of(family), *taps, *parts, "e=embed:image", images=[WIDE, TALL])
    got = record.features
    assert_close(got["i"][:, :256], got["e"])
    assert got["i"].shape[1] == (768 if family.startswith("qwen3_vl") else 256)
    assert {got[part].shape for part in ("norm1", "attn", "norm2", "mlp")} == {got["v"].shape}
    if family in ("llava_next", "llava_onevision"):
        assert 0 < len(got["ip"]) < len(got["i"])
    else:
        assert_close(got["p"], got["e"])
        assert_close(got["ip"], got["i"])
    tile_rows = {"llava": 577, "llava_next": 17, "internvl_hf": 17}.get(family)
    assert record.positions["c"].tolist() == (list(range(0, len(got["v"]), tile_rows)) if tile_rows else [])


def test_a_class_token_that_reaches_the_decoder_is_known(reference_of):
    reference = reference_of("llava", vision_feature_select_strategy="full")
    record = ask(reference, "p=projector:cls", "i=image_embeds:cls", images=[WIDE, TALL])
    assert record.positions["p"].tolist() == record.positions["i"].tolist() == [0, 577]


@pytest.mark.parametrize("family, patch", [("qwen2_vl", 14), ("qwen2_5_vl", 14), ("qwen3_vl", 16)])
def test_qwen_rows_are_in_raster_order(reference_of, family, patch):
    image = picture(14 * patch, 8 * patch)
    changed = image.copy()
    changed[5 * patch : 6 * patch, 8 * patch : 9 * patch] ^= 255
    before, after = (
        ask(reference_of(family), "v=vision.0.norm1", images=[one]).features["v"] for one in (image, changed)
    )
    assert (before != after).any(dim=1).nonzero().flatten().tolist() == [5 * 14 + 8]


def test_the_parts_of_a_block_add_up(reference_of):
    reference = reference_of("qwen3")
    parts = "attn mlp mid mlp_act q k v input_layernorm post_attention_layernorm gate up gate_act"
    taps = [f"{part}=layer.1.{part}:all" for part in parts.split()]
    got = ask(reference, "before=layer.0:all", "after=layer.1:all", *taps).features
    block = reference.model.model.layers[1]
    assert_close(got["before"] + got["attn"], got["mid"])
    assert_close(got["mid"] + got["mlp"], got["after"])
    assert_close(got["gate_act"] * got["up"], got["mlp_act"])
    assert_close(block.mlp.gate_proj(got["post_attention_layernorm"]), got["gate"])
    assert_close(block.mlp.up_proj(got["post_attention_layernorm"]), got["up"])
    assert_close(block.mlp.act_fn(got["gate"]), got["gate_act"])
    for name in "qkv":
        assert_close(getattr(block.self_attn, f"{name}_proj")(got["input_layernorm"]), got[name])


@pytest.mark.parametrize("family", ["llava_siglip", "qwen2_vl"])
def test_forcing_the_greedy_tokens_gives_the_same_rows(reference_of, family):
    reference, taps = reference_of(family), ("g=final:generated", "s=final:last_step", "p=final:last")
    free = ask(reference, *taps, images=[WIDE], max_new_tokens=4)
    forced = ask(reference, *taps, images=[WIDE], forced=free.output_token_ids)
    assert_close(forced.features, free.features)
    assert free.token_ids("g") == free.output_token_ids[:3]
    logits = reference.model.lm_head(torch.cat([free.features["p"][None], free.features["g"]]))
    assert logits.argmax(dim=1).tolist() == free.output_token_ids
    assert_close(free.features["s"], free.features["g"][-1])

    awkward = [reference.model.config.image_token_id, reference.processor.tokenizer.eos_token_id, 5]
    assert ask(reference, *taps, images=[WIDE], forced=awkward).token_ids("g") == awkward[:2]


def test_selections_narrow_the_rows_so_far(reference_of):
    record = ask(
        reference_of("llama"),
        "every=final:all",
        "sliced=final:2../..-1/-4..",
        "drawn=final:3../sample4",
        "last=final:5../last",
        "nothing=final:generated/last",
        "no_rows=final:image",
        "peak=final:..3:max+l2",
        "mean=final:generated:mean",
        prompt=list(range(10)),
        forced=[7, 8, 9],
        seed=3,
    )
    got, every = record.features, record.features["every"]
    keys = np.frombuffer(hashlib.shake_256(b"3:row").digest(8 * 9), "<u8")
    assert record.positions["sliced"].tolist() == [7, 8, 9, 10]
    assert record.positions["drawn"].tolist() == sorted(3 + keys.argsort()[:4])
    assert_close(got["last"], every[9])
    assert got["nothing"] is None
    assert got["no_rows"].shape == (0, 256)
    assert_close(got["peak"], every[:3].amax(0) / every[:3].amax(0).norm())
    assert_close(got["mean"], (every[10] + every[11]) / 2)


def test_a_request_without_images_has_no_image_rows(reference_of):
    record = ask(reference_of("llava_siglip"), "p=projector", "m=image_embeds:all:mean")
    assert record.features["p"].shape == (0, 256)
    assert record.features["m"] is None


def test_a_model_that_transformers_lacks_is_named(tmp_path):
    config = {"model_type": "llava", "architectures": ["TarsierForConditionalGeneration"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match="does not implement TarsierForConditionalGeneration"):
        Reference(str(tmp_path), "float32")
