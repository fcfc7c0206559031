"""Which patch of an image each of its rows is."""

from dataclasses import dataclass, field

import numpy as np

from vlmtap.actors.protocol import Space

NO_PATCH = -1


@dataclass(frozen=True)
class ImageLayout:
    patches: dict[Space, np.ndarray]
    """`[rows, 3]` tile, patch row and patch column in each space that the image passes through."""
    engine_rows: dict[Space, np.ndarray] = field(default_factory=dict)
    """Where the engine keeps each row, in spaces whose order it permutes."""

    def count(self, space: Space) -> int:
        return len(self.patches.get(space, ()))


def tiled(tiles: int, height: int, width: int, class_tokens: int = 0) -> np.ndarray:
    """The patches of equal tiles, each in raster order after its class tokens."""
    cells = np.indices((height, width)).reshape(2, -1).T
    cells = np.concatenate([np.full((class_tokens, 2), NO_PATCH), cells])
    return np.column_stack([np.repeat(np.arange(tiles), len(cells)), np.tile(cells, (tiles, 1))])


def unplaced(count: int) -> np.ndarray:
    """Rows that belong to an image but to no known patch of it."""
    return np.full((count, 3), NO_PATCH)
