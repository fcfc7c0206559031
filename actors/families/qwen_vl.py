"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: one patch grid of any size, which the tower reorders."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch

from vlmtap.actors.families.base import ImageInput, Paths, VisionFamily
from vlmtap.actors.families.layout import ImageLayout, tiled
from vlmtap.actors.families.tower_attention import from_encoder_attention
from vlmtap.errors import BadRequestError
from vlmtap.types.request import Embeddings
from vlmtap.types.settings import FrameSettings


class Qwen2VL(VisionFamily):
    architectures: ClassVar[tuple[str, ...]] = ("Qwen2VLForConditionalGeneration",)
    tower_blocks = Paths("visual.blocks", ("model.visual.blocks",))
    projector = Paths("visual.merger", ("model.visual.merger",))
    block_parts: ClassVar[dict[str, str]] = {part: part for part in ("norm1", "attn", "norm2", "mlp")}
    stacked_inputs = host_inputs = ("image_grid_thw",)
    tower_attention = ("attn.attn", from_encoder_attention)
    keeps_whole_picture = True
    takes_video = True
    default_framing = FrameSettings(fps=2)  # as in qwen-vl-utils

    @property
    def vision_blocks(self) -> int:
        return self.config.vision_config.depth

    @property
    def vision_width(self) -> int:
        return self.config.vision_config.embed_dim

    @property
    def vision_heads(self) -> int:
        return self.config.vision_config.num_heads

    def token_places(self, height: int, width: int) -> np.ndarray:
        """Return `[height, width]`: the tower's index for each group of patches that merges into a token."""
        return np.arange(height * width).reshape(height, width)

    def split(self, processor: Any, batch: Any, texts: list[str]) -> list[ImageInput]:
        grids = batch["image_grid_thw"]
        pixels = batch["pixel_values"].split(grids.prod(1).tolist())
        return [
            ImageInput(
                {"pixel_values": patches, "image_grid_thw": grid}, text, self._layout(*grid[1:].tolist())
            )
            for patches, grid, text in zip(pixels, grids, texts, strict=True)
        ]

    def resize_frame(
        self, scaler: Any, frame: torch.Tensor, count: int, options: dict[str, Any]
    ) -> torch.Tensor:
        """Resize a frame to a size that can depend on `count`, found by resizing an empty batch of videos."""
        from transformers.image_utils import SizeDict
        from transformers.video_processing_utils import BaseVideoProcessor

        *_, height, width = scaler.resize(
            frame.new_empty(0, count, *frame.shape[2:]),
            size=SizeDict(**self.video_size(options, count)),
            resample=options["resample"],
            factor=options["patch_size"] * options["merge_size"],
            temporal_factor=options["temporal_patch_size"],
            cap_pixels_per_frame=options["cap_pixels_per_frame"],
        ).shape
        return BaseVideoProcessor.resize(
            scaler, frame, SizeDict(height=height, width=width), options["resample"]
        )

    def video_size(self, options: dict[str, Any], count: int) -> dict[str, int]:
        """Return the processor's minimum and maximum number of pixels for a video of `count` frames."""
        return dict(options["size"])

    def split_video(self, processor: Any, batch: Any) -> list[ImageInput]:
        """Treat each pair of frames as an image, because the tower attends only within a pair."""
        pairs, height, width = batch["video_grid_thw"][0].tolist()
        grids = torch.tensor([[1, height, width]] * pairs)
        return self.split(
            processor, {"pixel_values": batch["pixel_values_videos"], "image_grid_thw": grids}, [""] * pairs
        )

    def video_offsets(self, batch: Any) -> np.ndarray | None:
        pairs, height, width = batch["video_grid_thw"][0].tolist()
        merge = self.config.vision_config.spatial_merge_size
        return np.indices((pairs, height // merge, width // merge)).reshape(3, -1)

    def from_embeddings(self, processor: Any, image: Embeddings) -> ImageInput:
        bare = super().from_embeddings(processor, image)
        if image.grid is None:
            raise BadRequestError(
                "this model's positions follow the image's shape; give the embeddings' grid"
            )
        merge = self.config.vision_config.spatial_merge_size
        grid = torch.tensor([1, image.grid[0] * merge, image.grid[1] * merge])
        return replace(bare, inputs={**bare.inputs, "image_grid_thw": grid})

    def _layout(self, height: int, width: int) -> ImageLayout:
        merge = self.config.vision_config.spatial_merge_size
        places = self.token_places(height // merge, width // merge)
        row, column = np.indices((height, width))
        patch_places = places[row // merge, column // merge] * merge**2 + row % merge * merge + column % merge
        tokens = tiled(1, *places.shape)
        return ImageLayout(
            {"vision": tiled(1, height, width), "projector": tokens, "image_embeds": tokens},
            {"vision": patch_places.ravel(), "projector": places.ravel()},
        )


class Qwen25VL(Qwen2VL):
    architectures: ClassVar[tuple[str, ...]] = ("Qwen2_5_VLForConditionalGeneration",)

    @property
    def vision_width(self) -> int:
        return self.config.vision_config.hidden_size

    def video_offsets(self, batch: Any) -> np.ndarray | None:
        offsets = torch.as_tensor(super().video_offsets(batch))
        offsets[0] = offsets[0] * (
            self.config.vision_config.tokens_per_second * batch["second_per_grid_ts"][0]
        )
        return offsets.numpy()

    def token_places(self, height: int, width: int) -> np.ndarray:
        vision = self.config.vision_config
        window = vision.window_size // vision.spatial_merge_size // vision.patch_size
        row, column = np.indices((height, width)).reshape(2, -1)
        window_by_window = np.lexsort((column, row, column // window, row // window))
        return np.argsort(window_by_window).reshape(height, width)


class Qwen3VL(Qwen2VL):
    architectures: ClassVar[tuple[str, ...]] = ("Qwen3VLForConditionalGeneration",)

    @property
    def vision_width(self) -> int:
        return self.config.vision_config.hidden_size

    @property
    def embeds_width(self) -> int:
        """The width of the image embeddings, with the deepstack features concatenated to the main ones."""
        return super().embeds_width * (1 + self._deepstack_levels)

    @property
    def first_stage_blocks(self) -> int:
        """Deepstack features are added to the first blocks' outputs, and never reach another stage."""
        return max(self._deepstack_levels, 1)

    def video_size(self, options: dict[str, Any], count: int) -> dict[str, int]:
        """Convert `min_pixels` and `max_pixels`, which apply to one frame, to a `size` for all frames."""
        least, most = options["size"]["shortest_edge"], options["size"]["longest_edge"]
        if options.get("min_pixels"):
            least = options["min_pixels"] * count
        if options.get("max_pixels"):
            pair = options["temporal_patch_size"]  # The processor rounds the count to whole pairs.
            most = min(most, options["max_pixels"] * min(count, round(count / pair) * pair))
        return {"shortest_edge": min(least, most), "longest_edge": most}

    def video_offsets(self, batch: Any) -> None:
        """Qwen3-VL needs no offsets: it writes a timestamp into the prompt before each pair of frames."""

    @property
    def _deepstack_levels(self) -> int:
        return len(getattr(self.config.vision_config, "deepstack_visual_indexes", ()))
