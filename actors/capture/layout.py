"""Where a request's tokens and image rows are."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from vlmtap.actors.capture.messages import Space

NO_PATCH = -1


@dataclass(frozen=True)
class ImageLayout:
    patches: dict[Space, np.ndarray]
    """`[rows, 3]` tile, patch row and patch column in each space that the image passes through."""
    engine_rows: dict[Space, np.ndarray] = field(default_factory=dict)
    """Where the engine keeps each row, in spaces whose order it permutes."""

    def count(self, space: Space) -> int:
        return len(self.patches.get(space, ()))


@dataclass(frozen=True)
class Layout:
    token_ids: list[int]
    images: tuple[ImageLayout, ...]
    image_positions: np.ndarray
    """The tokens that image embeddings fill, image after image."""
    answer_positions: np.ndarray

    def patches(self, space: Space) -> np.ndarray:
        """`[rows, 4]` image, tile, patch row and patch column."""
        if space == "tokens":
            return self._token_patches
        numbered = [np.insert(image.patches[space], 0, n, axis=1) for n, image in enumerate(self.images)]
        return np.concatenate([np.empty((0, 4)), *numbered]).astype(np.int32)

    def engine_rows(self, space: Space) -> np.ndarray:
        """Where the engine keeps each row of an image space."""
        rows, start = [np.empty(0, np.int64)], 0
        for image in self.images:
            rows.append(start + image.engine_rows.get(space, np.arange(image.count(space))))
            start += image.count(space)
        return np.concatenate(rows)

    @cached_property
    def _token_patches(self) -> np.ndarray:
        patches = np.full((len(self.token_ids), 4), NO_PATCH, np.int32)
        patches[self.image_positions] = self.patches("image_embeds")
        return patches


def tiled(tiles: int, height: int, width: int, class_tokens: int = 0) -> np.ndarray:
    """The patches of equal tiles, each in raster order after its class tokens."""
    cells = np.indices((height, width)).reshape(2, -1).T
    cells = np.concatenate([np.full((class_tokens, 2), NO_PATCH), cells])
    return np.column_stack([np.repeat(np.arange(tiles), len(cells)), np.tile(cells, (tiles, 1))])


def unplaced(count: int) -> np.ndarray:
    """Rows that belong to an image but to no known patch of it."""
    return np.full((count, 3), NO_PATCH)
