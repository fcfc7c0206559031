"""Builds the configs of a converted checkpoint: its decoder's, and LLaVA's with its processor."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from transformers import (
    CONFIG_MAPPING,
    LlavaConfig,
    LlavaImageProcessor,
    LlavaNextConfig,
    LlavaNextImageProcessor,
    LlavaNextProcessor,
    LlavaProcessor,
    PreTrainedConfig,
    TokenizersBackend,
)

_OLD_SPELLINGS = {"rope_theta", "rope_scaling", "torch_dtype"}
_NOT_INHERITED = {"architectures", "transformers_version", "id2label", "label2id"}


def decoder_config(model_type: str, settings: dict[str, Any]) -> PreTrainedConfig:
    """Build a decoder's config from those of `settings` that `model_type` has, ignoring the others."""
    kind = CONFIG_MAPPING[model_type]
    known = ({field.name for field in fields(kind)} | _OLD_SPELLINGS) - _NOT_INHERITED
    return kind(**{key: value for key, value in settings.items() if key in known})


def shared_settings(decoder: PreTrainedConfig) -> dict[str, Any]:
    """What the enclosing model's config takes from its decoder."""
    return {
        "text_config": decoder,
        "dtype": decoder.dtype,
        "tie_word_embeddings": decoder.tie_word_embeddings,
    }


def save_llava(
    folder: Path,
    config: PreTrainedConfig,
    pixels: dict[str, Any],
    tokenizer: TokenizersBackend,
    template: str,
) -> None:
    tower = config.vision_config
    class_tokens = int(tower.model_type == "clip_vision_model")
    dropped = int(config.vision_feature_select_strategy == "default")
    config.image_seq_length = (tower.image_size // tower.patch_size) ** 2 + class_tokens - dropped
    if isinstance(config, LlavaNextConfig):
        kind = LlavaNextProcessor
        images = LlavaNextImageProcessor(**pixels, image_grid_pinpoints=config.image_grid_pinpoints)
    else:
        kind, images = LlavaProcessor, LlavaImageProcessor(**pixels)
    kind(
        images,
        tokenizer,
        patch_size=tower.patch_size,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        num_additional_image_tokens=class_tokens,
        chat_template=template,
    ).save_pretrained(folder)
    config.save_pretrained(folder)


def llava_config(tiles: list[list[int]] | None = None, **settings: Any) -> PreTrainedConfig:
    """Return a LLaVA config, or a LLaVA-NeXT one if `tiles` lists its (height, width) resolutions."""
    if tiles is None:
        return LlavaConfig(architectures=["LlavaForConditionalGeneration"], **settings)
    architectures = ["LlavaNextForConditionalGeneration"]
    return LlavaNextConfig(architectures=architectures, image_grid_pinpoints=tiles, **settings)
