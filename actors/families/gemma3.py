"""Gemma 3: four norms a block, and image tokens that attend to each other both ways."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch.nn.functional import gelu

from vlmtap.actors.families.base import ImageInput, Paths, VisionFamily
from vlmtap.actors.families.layout import ImageLayout, tiled
from vlmtap.actors.families.llama import Llama
from vlmtap.actors.families.regions import WHOLE, Resizing
from vlmtap.actors.families.table import Site
from vlmtap.actors.families.tower_attention import from_encoder_attention
from vlmtap.errors import BadRequestError, UsageError
from vlmtap.types.request import Embeddings
from vlmtap.types.settings import DType


class Gemma3Decoder(Llama):
    model_types: ClassVar[tuple[str, ...]] = ("gemma3_text",)
    norms = (*Llama.norms, "pre_feedforward_layernorm", "post_feedforward_layernorm")

    @staticmethod
    def activate(gate: torch.Tensor) -> torch.Tensor:
        return gelu(gate, approximate="tanh")

    def dtypes(self, gpu: bool) -> tuple[DType, ...]:
        """Leave out float16, because the residual stream overflows it."""
        return "float32", "bfloat16"

    def block(self, index: int) -> dict[str, Site]:
        sites = super().block(index)
        if self.config.hidden_activation != "gelu_pytorch_tanh":
            del sites["mlp_act"], sites["gate_act"]
        return sites | {"mid": replace(sites["mid"], module="pre_feedforward_layernorm")}


class Gemma3(VisionFamily):
    architectures: ClassVar[tuple[str, ...]] = ("Gemma3ForConditionalGeneration",)
    tower_blocks = Paths(
        "vision_tower.vision_model.encoder.layers",
        ("model.vision_tower.encoder.layers", "model.vision_tower.vision_model.encoder.layers"),
    )
    tower_attention = ("self_attn.attn", from_encoder_attention)
    stacked_inputs = host_inputs = ("num_patches",)

    @property
    def two_way_blocks(self) -> Sequence[int]:
        return range(self.text_config.num_hidden_layers)

    def check(self, tensor_parallel: int) -> None:
        if self.config.mm_tokens_per_image > self.text_config.sliding_window:
            raise UsageError(
                "this Gemma's images are longer than its sliding window, which vLLM cannot follow"
            )

    def filled_token(self, processor: Any) -> str:
        return processor.tokenizer.image_token

    def split(self, processor: Any, batch: Any, texts: list[str]) -> list[ImageInput]:
        vision, tokens = self.config.vision_config, self.config.mm_tokens_per_image
        if batch["pixel_values"].shape[-2:] != (vision.image_size, vision.image_size):
            raise BadRequestError(
                f"the tower takes {vision.image_size} pixels a side; check the processor arguments"
            )
        side, token_side = vision.image_size // vision.patch_size, int(tokens**0.5)
        counts = [text.count(self.filled_token(processor)) // tokens for text in texts]
        images = []
        for text, tiles in zip(texts, batch["pixel_values"].split(counts), strict=True):
            rows = tiled(len(tiles), token_side, token_side)
            layout = ImageLayout(
                {"vision": tiled(len(tiles), side, side), "projector": rows, "image_embeds": rows}
            )
            images.append(
                ImageInput({"pixel_values": tiles, "num_patches": torch.tensor(len(tiles))}, text, layout)
            )
        return images

    def tile_regions(self, resizing: Resizing) -> np.ndarray:
        """The whole picture comes first. With pan and scan, crops along its longer side follow."""
        regions, crops = WHOLE.repeat(resizing.tiles, 0), resizing.tiles - 1
        if crops:
            axis, length = int(resizing.height > resizing.width), max(resizing.width, resizing.height)
            edges = np.minimum(np.arange(crops + 1) * -(-length // crops) / length, 1)
            regions[1:, axis], regions[1:, axis + 2] = edges[:-1], edges[1:]
        return regions

    def from_embeddings(self, processor: Any, image: Embeddings) -> ImageInput:
        tokens = self.config.mm_tokens_per_image
        tiles, spare = divmod(len(image.values), tokens)
        if spare:
            raise BadRequestError(
                f"these embeddings have {len(image.values)} rows, but an image has {tokens} for each crop"
            )
        return replace(
            super().from_embeddings(processor, replace(image, grid=None)),
            text=processor.replace_image_token({"num_crops": [tiles - 1]}, 0),
            layout=ImageLayout({"image_embeds": tiled(tiles, int(tokens**0.5), int(tokens**0.5))}),
        )
