"""LLaVA-NeXT and OneVision: a thumbnail, then an unpadded grid of tiles with a newline after each row."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from vlmtap.actors.families.base import ImageInput, VisionFamily
from vlmtap.actors.families.layout import NO_PATCH, ImageLayout, tiled, unplaced
from vlmtap.actors.families.llava import Llava
from vlmtap.actors.families.regions import WHOLE, Resizing, centred, grid_regions, padded_to_square
from vlmtap.errors import UsageError
from vlmtap.types.request import Embeddings
from vlmtap.types.settings import FrameSettings

_ONEVISION_MAX_TILES = 9


class LlavaNext(Llava):
    architectures: ClassVar[tuple[str, ...]] = ("LlavaNextForConditionalGeneration",)
    stacked_inputs = ("pixel_values", "image_sizes")
    host_inputs: ClassVar[tuple[str, ...]] = ("image_sizes",)

    def check(self, tensor_parallel: int) -> None:
        super().check(tensor_parallel)
        if self.tile_layout(1).count("projector") != self.side**2:
            raise UsageError("this vision_feature_select_strategy does not leave a square grid of patches")

    def split(self, processor: Any, batch: Any, texts: list[str]) -> list[ImageInput]:
        from transformers.models.llava_next.modeling_llava_next import get_anyres_image_grid_shape

        self.check_tiles(batch["pixel_values"])
        images = []
        for pixels, size in zip(batch["pixel_values"], batch["image_sizes"], strict=True):
            pinpoints, tile_size = self.config.image_grid_pinpoints, self.config.vision_config.image_size
            grid = get_anyres_image_grid_shape(size.tolist(), pinpoints, tile_size)
            tiles = 1 + math.prod(grid) if self.tiles_images(len(texts)) else 1
            patches = self.tile_layout(tiles).patches
            rows = self._pack(patches["projector"], grid, size.tolist())
            inputs = {"pixel_values": pixels[:tiles], "image_sizes": size}
            layout = ImageLayout({**patches, "image_embeds": rows})
            images.append(ImageInput(inputs, processor.image_token * len(rows), layout))
        return images

    def tile_regions(self, resizing: Resizing) -> np.ndarray:
        """The thumbnail is stretched. The other tiles cut up a canvas with the picture at its centre."""
        from transformers.image_processing_utils import get_patch_output_size, select_best_resolution
        from transformers.image_utils import ChannelDimension

        options, tile = resizing.options, self.config.vision_config.image_size
        if options.get("do_center_crop") and set(filter(None, dict(options["size"]).values())) != {tile}:
            raise resizing.unknown()
        if resizing.tiles == 1:
            return padded_to_square(resizing.width, resizing.height)
        size = resizing.height, resizing.width
        height, width = select_best_resolution(size, options["image_grid_pinpoints"])
        inner = get_patch_output_size(np.empty((0, *size)), (height, width), ChannelDimension.FIRST)
        tiles = grid_regions(height // tile, width // tile)
        return np.concatenate([WHOLE, centred(tiles, inner[::-1], (width, height))])

    def from_embeddings(self, processor: Any, image: Embeddings) -> ImageInput:
        # Features from before the projector do not say how their tiles are unpadded.
        return VisionFamily.from_embeddings(self, processor, image)

    def tiles_images(self, image_count: int) -> bool:
        return True

    def shrink(self, canvas: torch.Tensor) -> torch.Tensor:
        return canvas

    def _pack(self, projected: np.ndarray, grid: tuple[int, int], size: list[int]) -> np.ndarray:
        from transformers.models.llava_next.modeling_llava_next import unpad_image

        thumbnail, tiles = np.split(projected, [self.side**2])
        if not len(tiles):
            return np.concatenate([thumbnail, unplaced(1)])
        canvas = torch.from_numpy(tiles).view(*grid, self.side, self.side, 3).permute(4, 0, 2, 1, 3)
        canvas = self.shrink(unpad_image(canvas.flatten(1, 2).flatten(2, 3), size))
        canvas = torch.nn.functional.pad(canvas, (0, 1), value=NO_PATCH)
        return np.concatenate([thumbnail, canvas.flatten(1).T.numpy()])


class LlavaOnevision(LlavaNext):
    architectures: ClassVar[tuple[str, ...]] = ("LlavaOnevisionForConditionalGeneration",)
    host_inputs = ("image_sizes", "frame_rows")
    takes_video = True
    default_framing = FrameSettings(frames=32)  # as it was trained

    def check(self, tensor_parallel: int) -> None:
        super().check(tensor_parallel)
        if (ratio := self.config.vision_aspect_ratio) != f"anyres_max_{_ONEVISION_MAX_TILES}":
            raise UsageError(f"vLLM runs OneVision only with anyres_max_9, and this checkpoint has {ratio}")

    def split_video(self, processor: Any, batch: Any) -> list[ImageInput]:
        """Split a video into frames. Each is pooled to half its side, and one newline follows the last."""
        (frames,), side = batch["pixel_values_videos"], math.ceil(self.side / 2)
        self.check_tiles(frames)
        images = []
        for number, frame in enumerate(frames, 1):
            rows = np.concatenate([tiled(1, side, side), unplaced(int(number == len(frames)))])
            layout = ImageLayout({**self.tile_layout(1).patches, "image_embeds": rows})
            images.append(
                ImageInput({"frame": frame[None], "frame_rows": torch.tensor(len(rows))}, "", layout)
            )
        return images

    def encode(
        self, embed: Callable[..., Sequence[torch.Tensor]], inputs: dict[str, Any]
    ) -> Sequence[torch.Tensor]:
        if "frame" not in inputs:
            return embed(**inputs)
        videos = embed(pixel_values_videos=inputs["frame"][:, None])
        return [rows[:count] for rows, count in zip(videos, inputs["frame_rows"].tolist(), strict=True)]

    def tiles_images(self, image_count: int) -> bool:
        return image_count == 1

    def shrink(self, canvas: torch.Tensor) -> torch.Tensor:
        """Downsample a large `[3, height, width]` grid of patch coordinates as the model does its features.

        The model interpolates, so each resulting row is assigned to its nearest patch.
        """
        _, height, width = canvas.shape
        ratio = math.sqrt(height * width / (_ONEVISION_MAX_TILES * self.side**2))
        if ratio <= 1.1:
            return canvas
        size = (int(height // ratio), int(width // ratio))
        return torch.nn.functional.interpolate(canvas[None].float(), size, mode="nearest-exact")[0].long()
