"""Tarsier: LLaVA with a token after each row of patches and one after the image."""

import math
from typing import Any, ClassVar

import numpy as np
import PIL.Image
import torch

from vlmtap.actors.families.layout import unplaced
from vlmtap.actors.families.llava import Llava
from vlmtap.errors import BadRequestError
from vlmtap.io.images import MAX_PIXELS


def stretch(image: PIL.Image.Image, side: int) -> PIL.Image.Image:
    """Resize twice, as the published model does: up to a square, then to the tower's size."""
    longest, limit = max(image.size), math.isqrt(MAX_PIXELS)
    if longest > limit:
        raise BadRequestError(
            f"the image's longer side is {longest} pixels; shrink it to {limit} for Tarsier"
        )
    bicubic = PIL.Image.Resampling.BICUBIC
    return image.resize((longest, longest), bicubic).resize((side, side), bicubic)


class Tarsier(Llava):
    architectures: ClassVar[tuple[str, ...]] = ("TarsierForConditionalGeneration",)

    def before_processor(self, picture: PIL.Image.Image) -> PIL.Image.Image:
        return stretch(picture, self.config.vision_config.image_size)

    def arrange(self, projected: np.ndarray) -> np.ndarray:
        rows = [np.concatenate([row, unplaced(1)]) for row in np.split(projected, self.side)]
        return np.concatenate([*rows, unplaced(1)])

    def project(self, model: Any, features: torch.Tensor) -> torch.Tensor:
        return model.add_split_tokens(super().project(model, features)[None])[0]
