"""Where tiles lie in the picture, for `box[...]`.

A region is left, top, right and bottom, in fractions of the upright picture. A tile that holds padding
reaches beyond 0 or 1.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from vlmtap.errors import BadRequestError

WHOLE = np.array([[0.0, 0.0, 1.0, 1.0]])


@dataclass(frozen=True)
class Resizing:
    """What a processor was given for one picture, and what it made of it."""

    width: int
    height: int
    tiles: int
    text: str
    """The text that stands for the picture in the prompt."""
    options: dict[str, Any]
    """The image processor's settings, with the user's arguments applied."""

    def unknown(self) -> BadRequestError:
        return BadRequestError(
            "box cannot tell how this processor's settings crop or tile the picture; "
            "select the patches by index, as in image/3,7,9"
        )


def grid_regions(rows: int, columns: int) -> np.ndarray:
    """Return `[rows * columns, 4]`: equal tiles that cover the whole picture, in raster order."""
    row, column = np.indices((rows, columns)).reshape(2, -1)
    return np.column_stack([column / columns, row / rows, (column + 1) / columns, (row + 1) / rows])


def centred(regions: np.ndarray, inner: tuple[int, int], outer: tuple[int, int]) -> np.ndarray:
    """Convert regions of a canvas into regions of the picture at its centre. Sizes are width and height.

    The picture is padded along an axis where the canvas is larger, and cropped where it is smaller.
    """
    inner_size, outer_size = np.tile(inner, 2), np.tile(outer, 2)
    return (regions * outer_size - np.trunc((outer_size - inner_size) / 2)) / inner_size


def padded_to_square(width: int, height: int) -> np.ndarray:
    return centred(WHOLE, (width, height), (max(width, height),) * 2)
