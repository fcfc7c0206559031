"""Tarsier: LLaVA with a newline embedding after each row of patches, and a "new" one after each image."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from transformers import BatchFeature
from vllm.config import VllmConfig
from vllm.model_executor.models.llava import (
    LlavaDummyInputsBuilder,
    LlavaForConditionalGeneration,
    LlavaMultiModalProcessor,
    LlavaProcessingInfo,
)
from vllm.multimodal import MULTIMODAL_REGISTRY

from vlmtap.actors.families.tarsier import stretch


class TarsierProcessingInfo(LlavaProcessingInfo):
    def get_num_image_tokens(self, *, image_width: int, image_height: int) -> int:
        patches = super().get_num_image_tokens(image_width=image_width, image_height=image_height)
        return patches + math.isqrt(patches) + 1


class TarsierMultiModalProcessor(LlavaMultiModalProcessor):
    def _call_hf_processor(self, hf_data: Mapping[str, Any], hf_kwargs: Mapping[str, object]) -> BatchFeature:
        side = self.info.get_hf_config().vision_config.image_size
        images = [stretch(image, side) for image in hf_data["images"]]
        return super()._call_hf_processor({**hf_data, "images": images}, hf_kwargs)


@MULTIMODAL_REGISTRY.register_processor(
    TarsierMultiModalProcessor, info=TarsierProcessingInfo, dummy_inputs=LlavaDummyInputsBuilder
)
class TarsierForConditionalGeneration(LlavaForConditionalGeneration):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        # Copies of two rows of the decoder's embeddings, which ranks split and later stages lack.
        self.register_buffer("split_embeddings", torch.zeros(2, self.config.text_config.hidden_size))

    def add_split_tokens(self, projected: torch.Tensor) -> torch.Tensor:
        """`[images, patches, width]` to `[images, patches + rows + 1, width]`."""
        images, patches, _ = projected.shape
        rows = math.isqrt(patches)
        newline, new = self.split_embeddings
        grid = torch.cat([projected.unflatten(1, (rows, rows)), newline.expand(images, rows, 1, -1)], dim=2)
        return torch.cat([grid.flatten(1, 2), new.expand(images, 1, -1)], dim=1)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        def watched() -> Iterator[tuple[str, torch.Tensor]]:
            for name, tensor in weights:
                if name.endswith(".embed_tokens.weight"):
                    split_tokens = [self.config.image_newline_idx, self.config.image_new_idx]
                    self.split_embeddings.copy_(tensor[split_tokens])
                yield name, tensor

        return super().load_weights(watched())

    def _process_image_input(self, image_input: Mapping[str, Any]) -> torch.Tensor:
        embeddings = super()._process_image_input(image_input)
        return embeddings if image_input["type"] == "image_embeds" else self.add_split_tokens(embeddings)
