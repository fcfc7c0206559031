"""Tarsier: LLaVA with a token after each row of patches and one after the image."""

from typing import Any, ClassVar

import numpy as np
import torch

from vlmtap.actors.capture.layout import unplaced
from vlmtap.actors.families.llava import Llava


class Tarsier(Llava):
    architectures: ClassVar[tuple[str, ...]] = ("TarsierForConditionalGeneration",)

    def arrange(self, projected: np.ndarray) -> np.ndarray:
        rows = [np.concatenate([row, unplaced(1)]) for row in np.split(projected, self.side)]
        return np.concatenate([*rows, unplaced(1)])

    def project(self, model: Any, features: torch.Tensor) -> torch.Tensor:
        return model.add_split_tokens(super().project(model, features)[None])[0]
