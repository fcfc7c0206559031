"""SmolVLM and Idefics3: tiles with marker tokens between them, and a pixel-shuffle connector."""

import re
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch

from vlmtap.actors.families.base import ImageInput, Paths, VisionFamily
from vlmtap.actors.families.layout import ImageLayout, tiled
from vlmtap.actors.families.regions import WHOLE, Resizing, grid_regions
from vlmtap.actors.families.tower_attention import TowerAttention
from vlmtap.errors import BadRequestError
from vlmtap.types.request import Embeddings, StoredEmbeddings


def _read_tower_attention(
    module: Any, hidden_states: torch.Tensor, attention_mask: torch.Tensor | None = None, **_: object
) -> TowerAttention:
    """Project the rows once more, since this tower passes its queries and keys to no module."""
    projected = module.qkv_proj(hidden_states)[0]
    queries, keys, _values = projected.unflatten(-1, (3, -1, module.head_dim)).unbind(2)
    key_bias = None if attention_mask is None else attention_mask.flatten()
    return TowerAttention.of_tiles(queries, keys, module.scale, key_bias)


class Idefics3(VisionFamily):
    architectures: ClassVar[tuple[str, ...]] = (
        "Idefics3ForConditionalGeneration",
        "SmolVLMForConditionalGeneration",
    )
    decoder = Paths("model.text_model", ("model.text_model", "text_model"))
    tower_blocks = Paths("model.vision_model.encoder.layers", ("vision_model.encoder.layers",))
    projector = Paths("model.connector", ("connector",))
    stacked_inputs = host_inputs = ("num_patches",)
    tower_attention = ("self_attn", _read_tower_attention)
    takes_video = True

    def split(self, processor: Any, batch: Any, texts: list[str]) -> list[ImageInput]:
        size = self.config.vision_config.image_size
        pixels, masks = batch["pixel_values"][0], batch["pixel_attention_mask"][0]
        if pixels.shape[-2:] != (size, size):
            raise BadRequestError(
                f"the processor made tiles of {tuple(pixels.shape[-2:])} pixels, but the tower takes "
                f"{size} by {size}; check the processor arguments"
            )
        counts = [text.count(processor.image_token) // self._token_side**2 for text in texts]
        images = []
        for text, tiles, mask in zip(texts, pixels.split(counts), masks.split(counts), strict=True):
            inputs = {
                "pixel_values": tiles,
                "pixel_attention_mask": mask,
                "num_patches": torch.tensor(len(tiles)),
            }
            tokens = tiled(len(tiles), self._token_side, self._token_side)
            vision = tiled(len(tiles), self._patch_side, self._patch_side)
            layout = ImageLayout({"vision": vision, "projector": tokens, "image_embeds": tokens})
            images.append(ImageInput(inputs, text, layout))
        return images

    def tile_regions(self, resizing: Resizing) -> np.ndarray:
        """The picture is stretched over a grid of tiles, which their markers name. The thumbnail is last."""
        markers = re.findall(r"<row_(\d+)_col_(\d+)>", resizing.text)
        return np.concatenate([grid_regions(*map(int, markers[-1])), WHOLE]) if markers else WHOLE

    @property
    def tile_coverage(self) -> float:
        return self._patch_side * self.config.vision_config.patch_size / self.config.vision_config.image_size

    def split_video(self, processor: Any, batch: Any) -> list[ImageInput]:
        texts = [processor.image_token * self._token_side**2] * batch["pixel_values"].shape[1]
        masks = batch["pixel_attention_mask"].flatten(2, -2)[:, :, : batch["pixel_values"].shape[-2]]
        return self.split(processor, {**batch, "pixel_attention_mask": masks}, texts)

    def from_embeddings(self, processor: Any, image: Embeddings) -> ImageInput:
        side = self._token_side
        rows, columns = self._tiling(processor, image)
        tiles = rows * columns + 1
        if len(image.values) != tiles * side**2:
            raise BadRequestError(
                f"these embeddings have {len(image.values)} rows, but an image has {side**2} for each tile; "
                f"for one that was split, set grid to its rows and columns of tiles, each times {side}"
            )
        text = processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
        layout = ImageLayout({"image_embeds": tiled(tiles, side, side)})
        return replace(
            super().from_embeddings(processor, replace(image, grid=None)), text=text, layout=layout
        )

    def _tiling(self, processor: Any, image: Embeddings) -> tuple[int, int]:
        """Return the numbers of rows and columns of tiles, without the thumbnail. (0, 0) means no tiling."""
        side = self._token_side
        if isinstance(image, StoredEmbeddings):
            # Each tile has a marker before it, and each image ends with its thumbnail.
            text = processor.tokenizer.decode(image.prompt_token_ids)
            images = text.split(f"<global-img>{processor.image_token}")[:-1]
            own = images[image.image_index] if image.image_index < len(images) else ""
            markers = re.findall(r"<row_(\d+)_col_(\d+)>" + re.escape(processor.image_token), own)
            row, column = markers[-1] if markers else (0, 0)
            return int(row), int(column)
        if image.grid is None or tuple(image.grid) == (side, side):
            return 0, 0
        return image.grid[0] // side, image.grid[1] // side

    @property
    def _patch_side(self) -> int:
        return self.config.vision_config.image_size // self.config.vision_config.patch_size

    @property
    def _token_side(self) -> int:
        return self._patch_side // self.config.scale_factor
