"""Reads a CLIP or SigLIP vision tower, either alone or as the vision half of a contrastive model."""

from typing import Any

import torch
from transformers import AutoImageProcessor, CLIPVisionConfig, SiglipVisionConfig

from vlmtap.actors.checkpoints.source import ModelSource
from vlmtap.actors.checkpoints.weight_files import Tensors
from vlmtap.errors import UsageError

_PARTS = ("embeddings.", "pre_layrnorm.", "encoder.", "post_layernorm.")
_PIXEL_SETTINGS = (
    *("do_resize", "size", "resample", "do_center_crop", "crop_size"),
    *("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"),
)


def tower_config(tower: ModelSource) -> CLIPVisionConfig | SiglipVisionConfig:
    config = tower.json("config.json")
    kind = config.get("model_type")
    vision = {key: value for key, value in config.get("vision_config", config).items() if key != "model_type"}
    if kind in ("clip", "clip_vision_model"):
        return CLIPVisionConfig(**vision)
    if kind in ("siglip", "siglip_vision_model"):
        return SiglipVisionConfig(**vision | {"vision_use_head": False})
    raise UsageError(f"vision tower {tower.name!r} is of type {kind!r}; use a CLIP or SigLIP tower")


def has_pixel_settings(source: ModelSource) -> bool:
    return bool(
        source.json("preprocessor_config.json") or source.json("processor_config.json").get("image_processor")
    )


def pixel_settings(source: ModelSource) -> dict[str, Any]:
    """How the checkpoint resizes, crops and normalises an image."""
    if not has_pixel_settings(source):
        raise UsageError(f"{source.name!r} has no preprocessor_config.json; save its image processor there")
    processor = AutoImageProcessor.from_pretrained(
        source.name, revision=source.commit, trust_remote_code=False
    )
    settings = processor.to_dict()
    return {"do_center_crop": False} | {
        k: settings[k] for k in _PIXEL_SETTINGS if settings.get(k) is not None
    }


def tower_tensor(name: str, tensor: torch.Tensor) -> Tensors:
    """A tower's tensor under its name in LLaVA. The text half and the pooling head are dropped."""
    name = name.removeprefix("vision_model.")
    return {f"vision_tower.vision_model.{name}": tensor} if name.startswith(_PARTS) else {}
