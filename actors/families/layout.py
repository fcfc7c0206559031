"""Maps the rows of an image's features to the patches that they come from."""

from dataclasses import dataclass, field

import numpy as np

from vlmtap.actors.protocol import Space

NO_PATCH = -1


@dataclass(frozen=True)
class ImageLayout:
    patches: dict[Space, np.ndarray]
    """For each space that the image passes through, `[rows, 3]`: tile, patch row and patch column."""
    engine_rows: dict[Space, np.ndarray] = field(default_factory=dict)
    """For each space whose rows the engine permutes, `[rows]`: each row's index in the engine's tensor."""
    tile_regions: np.ndarray | None = None
    """`[tiles, 4]`: the part of the picture that each tile's patches cover. Set only if a `box` needs it."""

    def centres(self, space: Space) -> np.ndarray:
        """Return `[rows, 2]`: the x and y of each row's patch in the picture, or NaN if it has no patch."""
        assert self.tile_regions is not None
        tile, cells = self.patches[space][:, 0], self.patches[space][:, [2, 1]]
        # A video's frame has one region, and the frame's number as its tile.
        regions = self.tile_regions[tile.clip(0, len(self.tile_regions) - 1)]
        within = (cells + 0.5) / (cells.max(0) + 1)
        return np.where(cells < 0, np.nan, regions[:, :2] + within * (regions[:, 2:] - regions[:, :2]))

    def count(self, space: Space) -> int:
        return len(self.patches.get(space, ()))


def tiled(tiles: int, height: int, width: int, class_tokens: int = 0) -> np.ndarray:
    """Return `[rows, 3]` patch coordinates for equal tiles: class tokens first, then raster order."""
    cells = np.indices((height, width)).reshape(2, -1).T
    cells = np.concatenate([np.full((class_tokens, 2), NO_PATCH), cells])
    rows = np.column_stack([np.repeat(np.arange(tiles), len(cells)), np.tile(cells, (tiles, 1))])
    return rows.astype(np.int32)  # They are most of what a preparer sends to the replica.


def unplaced(count: int) -> np.ndarray:
    """Return `[count, 3]` coordinates for rows that have no known patch, such as newline tokens."""
    return np.full((count, 3), NO_PATCH, np.int32)
