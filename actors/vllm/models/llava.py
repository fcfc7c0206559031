"""Makes vLLM's LLaVA models build what transformers builds."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.models import llava

from vlmtap.actors.families.table import stream
from vlmtap.patching import replaced


@contextmanager
def loading_llava(blocks: int, feature_depths: list[int], dropped_rows: int) -> Iterator[None]:
    """vLLM stops the tower at the feature layer, and reads one layer only."""
    create = BaseModelLoader.create_model

    def create_and_repair(*args: Any, **kwargs: Any) -> Any:
        model = create(*args, **kwargs)
        model._image_pixels_to_features = partial(_tower_features, feature_depths, dropped_rows)
        model._video_pixels_to_features = partial(_frame_features, model)
        _widen_projector(model, model.config.vision_config.hidden_size * len(feature_depths))
        return model

    with (
        replaced(llava, "_get_num_hidden_layers", lambda config: blocks),
        replaced(BaseModelLoader, "create_model", create_and_repair),
    ):
        yield


def _tower_features(depths: list[int], dropped_rows: int, tower: Any, pixels: torch.Tensor) -> torch.Tensor:
    tower = tower.vision_model
    hidden = tower.embeddings(pixels)
    if hasattr(tower, "pre_layrnorm"):  # CLIP has it, under this spelling; SigLIP does not.
        hidden = tower.pre_layrnorm(hidden)
    kept = {0: hidden}
    for depth, block in enumerate(tower.encoder.layers, start=1):
        hidden = stream(block(hidden))[0]
        if depth in depths:
            kept[depth] = hidden
    return torch.cat([kept[depth][:, dropped_rows:] for depth in depths], dim=-1)


def _frame_features(model: Any, tower: Any, frames: torch.Tensor) -> torch.Tensor:
    return model.apply_pooling(model.multi_modal_projector(model._image_pixels_to_features(tower, frames)))


def _widen_projector(model: Any, width: int) -> None:
    old, config = model.multi_modal_projector.linear_1, model.config
    if isinstance(old, torch.nn.Linear):  # OneVision's projector is not split over ranks.
        if old.in_features != width:
            model.multi_modal_projector.linear_1 = torch.nn.Linear(
                width, old.out_features, old.bias is not None
            )
    elif old.input_size != width:
        model.multi_modal_projector.linear_1 = type(old)(
            width,
            old.output_size,
            bias=config.multimodal_projector_bias,
            quant_config=old.quant_config,
            prefix=old.prefix,
        )
