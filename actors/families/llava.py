"""LLaVA-1.5, with a CLIP or SigLIP tower and one or several feature layers."""

from typing import Any, ClassVar

import numpy as np
import torch

from vlmtap.actors.families.base import FEATURES_INPUT, ImageInput, Paths, VisionFamily
from vlmtap.actors.families.layout import ImageLayout, tiled
from vlmtap.actors.families.regions import WHOLE, Resizing, centred, padded_to_square
from vlmtap.actors.families.tower_attention import from_encoder_attention
from vlmtap.errors import BadRequestError, UsageError
from vlmtap.types.request import Embeddings

_CLASS_TOKENS = {"clip_vision_model": 1, "siglip_vision_model": 0}


class Llava(VisionFamily):
    architectures: ClassVar[tuple[str, ...]] = ("LlavaForConditionalGeneration",)
    tower_blocks = Paths(
        "vision_tower.vision_model.encoder.layers",
        (
            "model.vision_tower.encoder.layers",
            "model.vision_tower.vision_model.encoder.layers",
            "vision_tower.encoder.layers",
        ),
    )
    tower_attention = ("self_attn.attn", from_encoder_attention)

    @property
    def side(self) -> int:
        """The number of patches along one side of a tile."""
        return self.config.vision_config.image_size // self.config.vision_config.patch_size

    @property
    def feature_depths(self) -> list[int]:
        """How many blocks lie before each hidden state that the projector reads."""
        layers = self.config.vision_feature_layer
        return [
            layer % (self.vision_blocks + 1) for layer in ([layers] if isinstance(layers, int) else layers)
        ]

    @property
    def dropped_rows(self) -> int:
        """How many leading rows of a tile are dropped before the projector, even if it has no class token."""
        return int(self.config.vision_feature_select_strategy == "default")

    @property
    def feature_width(self) -> int:
        return self.vision_width * len(self.feature_depths)

    def check(self, tensor_parallel: int) -> None:
        if (tower := self.config.vision_config.model_type) not in _CLASS_TOKENS:
            raise UsageError(f"this LLaVA has a {tower} tower; only CLIP and SigLIP towers can be captured")

    def vision_blocks_for(self, tapped: int) -> int:
        return max(tapped, *self.feature_depths)

    def tile_layout(self, tiles: int) -> ImageLayout:
        vision = tiled(tiles, self.side, self.side, _CLASS_TOKENS[self.config.vision_config.model_type])
        projector = vision.reshape(tiles, -1, 3)[:, self.dropped_rows :].reshape(-1, 3)
        return ImageLayout(
            {"vision": vision, "projector": projector, "image_embeds": self.arrange(projector)}
        )

    def arrange(self, projected: np.ndarray) -> np.ndarray:
        """Map the `[rows, 3]` patch coordinates of the projector's output to those of the decoder's input."""
        return projected

    def split(self, processor: Any, batch: Any, texts: list[str]) -> list[ImageInput]:
        self.check_tiles(batch["pixel_values"])
        layout = self.tile_layout(1)
        text = processor.image_token * layout.count("image_embeds")
        return [ImageInput({"pixel_values": pixels[None]}, text, layout) for pixels in batch["pixel_values"]]

    def tile_regions(self, resizing: Resizing) -> np.ndarray:
        """Follow the processor, which may pad to a square, then resizes, and may then crop the centre."""
        options, width, height, region = resizing.options, resizing.width, resizing.height, WHOLE
        # Other processors pad a batch, not the picture.
        if options.get("do_pad") and options["image_processor_type"].startswith("LlavaImageProcessor"):
            region = padded_to_square(width, height)
            width = height = max(width, height)
        if not options.get("do_center_crop"):
            return region
        if options.get("do_resize"):
            size = {name: side for name, side in dict(options["size"]).items() if side}
            if size.keys() == {"width", "height"}:
                width, height = size["width"], size["height"]
            elif size.keys() == {"shortest_edge"}:
                short = min(width, height)
                width, height = (size["shortest_edge"] * side // short for side in (width, height))
            else:
                raise resizing.unknown()
        crop = centred(WHOLE, (width, height), (self.config.vision_config.image_size,) * 2)
        return np.tile(region[:, :2], 2) + crop * np.tile(region[:, 2:] - region[:, :2], 2)

    @property
    def tile_coverage(self) -> float:
        return self.side * self.config.vision_config.patch_size / self.config.vision_config.image_size

    def check_tiles(self, pixels: torch.Tensor) -> None:
        size = self.config.vision_config.image_size
        if pixels.shape[-2:] != (size, size):
            raise BadRequestError(
                f"the processor made tiles of {tuple(pixels.shape[-2:])} pixels, but the tower takes "
                f"{size} by {size}; check the processor arguments"
            )

    def from_embeddings(self, processor: Any, image: Embeddings) -> ImageInput:
        rows, width = image.values.shape
        if image.stage == "auto" and width == self.feature_width == self.embeds_width:
            raise BadRequestError(
                f"embeddings are {width} wide both before and after this model's projector; "
                "set their stage to before_projector or after_projector"
            )
        if image.stage == "after_projector" or (image.stage == "auto" and width == self.embeds_width):
            return super().from_embeddings(processor, image)
        layout = self.tile_layout(1)
        if (rows, width) != (layout.count("projector"), self.feature_width):
            raise BadRequestError(
                f"embeddings of shape [{rows}, {width}] fit neither before this model's projector, "
                f"[{layout.count('projector')}, {self.feature_width}], "
                f"nor after it, [rows, {self.embeds_width}]"
            )
        layout = ImageLayout({space: rows for space, rows in layout.patches.items() if space != "vision"})
        text = processor.image_token * layout.count("image_embeds")
        return ImageInput({FEATURES_INPUT: image.values}, text, layout)
