"""InternVL in transformers' layout: tiles and a thumbnail, pixel-shuffled before the projector."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch

from vlmtap.actors.families.base import ImageInput, Paths, VisionFamily
from vlmtap.actors.families.layout import ImageLayout, tiled
from vlmtap.actors.families.regions import WHOLE, Resizing, grid_regions
from vlmtap.actors.families.tower_attention import from_encoder_attention
from vlmtap.errors import UsageError
from vlmtap.types.request import Embeddings
from vlmtap.types.settings import FrameSettings


class InternVL(VisionFamily):
    architectures: ClassVar[tuple[str, ...]] = ("InternVLForConditionalGeneration",)
    tower_blocks = Paths("vision_tower.encoder.layer", ("model.vision_tower.encoder.layer",))
    block_parts: ClassVar[dict[str, str]] = {
        "norm1": "layernorm_before",
        "norm2": "layernorm_after",
        "mlp": "mlp",
    }
    stacked_inputs = host_inputs = ("image_num_patches", "image_token_id")
    takes_video = True
    default_framing = FrameSettings(frames=8)  # as in its authors' README
    tower_attention = ("attention.attn", from_encoder_attention)
    splits_tower_heads = False

    def check(self, tensor_parallel: int) -> None:
        if (self.config.vision_feature_layer, self.config.vision_feature_select_strategy) != (-1, "default"):
            raise UsageError("vLLM runs InternVL only from the tower's last layer, without its class token")

    def split(self, processor: Any, batch: Any, texts: list[str]) -> list[ImageInput]:
        vision = self.config.vision_config
        side = vision.image_size[0] // vision.patch_size[0]
        token_side = int(side * self.config.downsample_ratio)
        counts = [text.count(processor.image_token) // token_side**2 for text in texts]
        images = []
        for text, tiles in zip(texts, batch["pixel_values"].split(counts), strict=True):
            inputs = {
                "pixel_values": tiles,
                "image_num_patches": torch.tensor(len(tiles)),
                "image_token_id": torch.tensor(processor.image_token_id),
            }
            tokens = tiled(len(tiles), token_side, token_side)
            patches = tiled(len(tiles), side, side, class_tokens=1)
            layout = ImageLayout({"vision": patches, "projector": tokens, "image_embeds": tokens})
            images.append(ImageInput(inputs, text, layout))
        return images

    def tile_regions(self, resizing: Resizing) -> np.ndarray:
        """The picture is stretched over a grid of tiles. The thumbnail is last."""
        from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

        if resizing.tiles == 1:
            return WHOLE
        options, tile = resizing.options, tuple(self.config.vision_config.image_size)
        columns, rows = get_optimal_tiled_canvas(
            (resizing.height, resizing.width), tile, options["min_patches"], options["max_patches"]
        )
        if rows * columns + 1 != resizing.tiles:
            raise resizing.unknown()
        return np.concatenate([grid_regions(rows, columns), WHOLE])

    def split_video(self, processor: Any, batch: Any) -> list[ImageInput]:
        texts = [processor.image_token * processor.image_seq_length] * len(batch["pixel_values"])
        return self.split(processor, batch, texts)

    def from_embeddings(self, processor: Any, image: Embeddings) -> ImageInput:
        bare = super().from_embeddings(processor, image)
        return replace(bare, text=processor.start_image_token + bare.text + processor.end_image_token)
