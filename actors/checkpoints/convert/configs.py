"""Saves the config and processor of transformers' LLaVA and LLaVA-NeXT."""

from pathlib import Path
from typing import Any

from transformers import (
    LlavaConfig,
    LlavaImageProcessor,
    LlavaNextConfig,
    LlavaNextImageProcessor,
    LlavaNextProcessor,
    LlavaProcessor,
    PreTrainedConfig,
    TokenizersBackend,
)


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
    """`tiles` lists the (height, width) grids of an any-resolution model."""
    if tiles is None:
        return LlavaConfig(architectures=["LlavaForConditionalGeneration"], **settings)
    architectures = ["LlavaNextForConditionalGeneration"]
    return LlavaNextConfig(architectures=architectures, image_grid_pinpoints=tiles, **settings)
