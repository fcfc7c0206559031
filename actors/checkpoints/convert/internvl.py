"""InternVL as its authors publish it (`InternVLChatModel`), converted so that no remote code runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import (
    GotOcr2ImageProcessor,
    InternVLConfig,
    InternVLProcessor,
    InternVLVideoProcessor,
    InternVLVisionConfig,
    PreTrainedConfig,
)
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from vlmtap.actors.checkpoints.convert import chat_templates
from vlmtap.actors.checkpoints.convert.configs import decoder_config, shared_settings
from vlmtap.actors.checkpoints.convert.internlm2 import llama_tensors, load_internlm2_tokenizer
from vlmtap.actors.checkpoints.source import ModelSource
from vlmtap.actors.checkpoints.vocabulary import fit_vocabulary, load_tokenizer, with_tokens
from vlmtap.actors.checkpoints.weight_files import Tensors, WeightShard, convert_shards, decoder_tensor
from vlmtap.errors import UsageError

_DECODERS = {
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "LlamaForCausalLM": "llama",
    "InternLM2ForCausalLM": "llama",
}

# Each format's system message, which the models were trained with, and what follows a turn.
_SYSTEM_2 = "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, 是一个有用无害的人工智能助手。"  # noqa: E501, RUF001
_SYSTEM_2_5 = "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"  # noqa: E501, RUF001
_FORMATS = {
    "internvl2_5": (_SYSTEM_2_5, "\n"),
    "Hermes-2": (_SYSTEM_2, ""),
    "internlm2-chat": (_SYSTEM_2, ""),
}

_TOKENS = {
    "start_image_token": "<img>",
    "end_image_token": "</img>",
    "context_image_token": "<IMG_CONTEXT>",
    "video_token": "<|video_pad|>",  # the processor insists on one
}
_TOWER_SETTINGS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("image_size", "patch_size", "hidden_act", "layer_norm_eps"),
)
_NAMES = {
    "mlp1.0.": "multi_modal_projector.layer_norm.",
    "mlp1.1.": "multi_modal_projector.linear_1.",
    "mlp1.3.": "multi_modal_projector.linear_2.",
    "vision_model.": "vision_tower.",
    ".class_embedding": ".cls_token",
    ".position_embedding": ".position_embeddings",
    ".patch_embedding.": ".patch_embeddings.projection.",
    ".layers.": ".layer.",
    ".attn.proj.": ".attn.projection_layer.",
    ".attn.": ".attention.",
    ".norm1.": ".layernorm_before.",
    ".norm2.": ".layernorm_after.",
    ".ls1": ".lambda_1",
    ".ls2": ".lambda_2",
}


@dataclass(frozen=True)
class OriginalInternVL:
    model: ModelSource

    def write_metadata(self, folder: Path) -> None:
        original = self._settings()
        decoder, vision = _decoder(original["llm_config"]), original["vision_config"]
        if _is_internlm2(original["llm_config"]):
            plain = load_internlm2_tokenizer(self.model)
        else:
            plain = load_tokenizer(self.model, decoder)
        tokenizer = with_tokens(plain, **_TOKENS)
        fit_vocabulary(folder, self.model, decoder, tokenizer, "<|im_end|>")

        side, ratio = vision["image_size"], original["downsample_ratio"]
        tile_tokens = int((side // vision["patch_size"] * ratio) ** 2)
        InternVLConfig(
            architectures=["InternVLForConditionalGeneration"],
            **shared_settings(decoder),
            vision_config=InternVLVisionConfig(
                **{key: vision[key] for key in _TOWER_SETTINGS},
                attention_bias=vision["qkv_bias"],
                use_qk_norm=vision["qk_normalization"],
                norm_type=vision.get("norm_type", "rms_norm"),
            ),
            image_token_id=tokenizer.context_image_token_id,
            image_seq_length=tile_tokens,
            downsample_ratio=ratio,
        ).save_pretrained(folder)

        pixels = {
            "size": {"height": side, "width": side},
            "image_mean": IMAGENET_DEFAULT_MEAN,
            "image_std": IMAGENET_DEFAULT_STD,
        }
        images = GotOcr2ImageProcessor(
            **pixels,
            crop_to_patches=True,
            min_patches=original["min_dynamic_patch"],
            max_patches=original["max_dynamic_patch"],
        )
        system, separator = _FORMATS[original["template"]]
        placement = chat_templates.ImageTokenFormat(tokenizer.context_image_token, tokenizer.video_token)
        template = chat_templates.chatml(original.get("system_message") or system, separator, placement)
        InternVLProcessor(
            images, tokenizer, InternVLVideoProcessor(**pixels), tile_tokens, chat_template=template
        ).save_pretrained(folder)

    def has_own_system_message(self) -> bool:
        settings = self._settings()
        return settings.get("system_message") not in (None, "", _FORMATS[settings["template"]][0])

    def shards(self, config: dict[str, Any]) -> Iterator[WeightShard]:
        decoder = config["text_config"]
        internlm2 = _is_internlm2(self._settings()["llm_config"])

        def rule(name: str, tensor: torch.Tensor) -> Tensors:
            if not name.startswith("language_model."):
                return _vision_tensors(name, tensor)
            name = name.removeprefix("language_model.")
            parts = {name: tensor}
            if internlm2:
                parts = llama_tensors(name, tensor, decoder["num_key_value_heads"], decoder["head_dim"])
            return {
                new: converted
                for part, rows in parts.items()
                for new, converted in decoder_tensor(part, rows, decoder["vocab_size"]).items()
            }

        return convert_shards(self.model, rule)

    def _settings(self) -> dict[str, Any]:
        settings = self.model.json("config.json")
        decoder = settings.get("llm_config", {})
        found = settings | {"decoder": decoder.get("architectures", [None])[0]}
        supported: dict[str, list[object]] = {
            "decoder": [*_DECODERS],
            "template": [*_FORMATS],
            "ps_version": ["v2"],
            "select_layer": [-1],
            "dynamic_image_size": [True],
            "use_thumbnail": [True],
            "force_image_size": [None, settings.get("vision_config", {}).get("image_size")],
            "use_backbone_lora": [None, 0],
            "use_llm_lora": [None, 0],
            "quantization_config": [None],
        }
        for key, values in supported.items():
            if found.get(key) not in values:
                raise UsageError(
                    f"{self.model.name!r} uses {key}={found.get(key)!r}, which cannot be converted exactly; "
                    "use its -hf release"
                )
        return settings


def _is_internlm2(decoder: dict[str, Any]) -> bool:
    return decoder["architectures"] == ["InternLM2ForCausalLM"]


def _decoder(settings: dict[str, Any]) -> PreTrainedConfig:
    if _is_internlm2(settings):
        settings = settings | {"attention_bias": settings.get("bias", True)}
    scaling = settings.get("rope_scaling") or {}
    if scaling.get("rope_type", scaling.get("type")) == "dynamic":
        # The original scales only past max_position_embeddings, where vLLM would scale every prompt.
        settings = settings | {"rope_scaling": None}
    return decoder_config(_DECODERS[settings["architectures"][0]], settings)


def _vision_tensors(name: str, tensor: torch.Tensor) -> Tensors:
    for old, new in _NAMES.items():
        name = name.replace(old, new)
    if ".qkv." not in name:
        return {name: tensor}
    return {
        name.replace("qkv", f"{part}_proj"): rows for part, rows in zip("qkv", tensor.chunk(3), strict=True)
    }
