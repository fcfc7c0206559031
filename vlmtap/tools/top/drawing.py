"""Draws one example of a latent, with each patch as bright as the latent is strong in it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from vlmtap.errors import BadRequestError
from vlmtap.tools.search.contact_sheet import SIDE
from vlmtap.tools.search.pictures import Picture
from vlmtap.types.record import Record

if TYPE_CHECKING:
    from vlmtap.tools.top.tiles import Tile

_UNLIT = 0.25
"""The brightness of a patch in which the latent does not fire."""

FindTile = Callable[[int], "Tile | None"]


def latent_values(record: Record, name: str, latent: int) -> np.ndarray:
    """Return the latent's value in each row of a `[rows, width]` tap. It is 0 where a top-k tap lacks it."""
    features = record.features[name]
    assert features is not None
    if name in record.indices:
        return (features.float() * (record.indices[name] == latent)).sum(1).numpy()
    return features[:, latent].float().numpy()


def draw_example(
    record: Record, name: str, latent: int, position: int, find_tile: FindTile
) -> Image.Image | None:
    """Draw the tile that holds `position`, lit by the latent. Return None if the row's first image lacks it.

    For a text token, this draws the tile with the latent's strongest patch.
    """
    values, patches = latent_values(record, name, latent), record.patches[name].numpy()
    is_placed = patches[:, 2] >= 0
    if not is_placed.any():
        return None
    is_example = record.positions[name].numpy() == position
    image, number = patches[np.lexsort((values, is_example, is_placed))[-1], :2]
    if image != 0 or (tile := find_tile(int(number))) is None:
        return None
    shown = is_placed & (patches[:, 0] == 0) & (patches[:, 1] == number)
    rows, columns = patches[shown, 2:].T
    if rows.max() >= tile.grid[0] or columns.max() >= tile.grid[1]:
        return None
    # A latent that is nowhere positive is scaled from its smallest value.
    low, high = 0 if values.max() > 0 else values.min(), values.max()
    strength = np.zeros(tile.grid, np.float32)
    strength[rows, columns] = ((values[shown] - low) / (high - low or 1)).clip(0, 1)
    picture = ImageOps.contain(tile.picture, (SIDE, SIDE))
    light = Image.fromarray(_UNLIT + (1 - _UNLIT) * strength).resize(picture.size, Image.Resampling.NEAREST)
    picture = Image.fromarray((np.asarray(picture) * np.asarray(light)[..., None]).round().astype(np.uint8))
    height, width = picture.height / tile.grid[0], picture.width / tile.grid[1]
    for row, column in patches[shown & is_example, 2:]:
        box = (column * width - 1, row * height - 1, (column + 1) * width, (row + 1) * height)
        ImageDraw.Draw(picture).rectangle(box, outline="yellow")
    return _padded(picture)


def plain_picture(source: Picture, white_level: int | None) -> Image.Image | None:
    try:
        return _padded(Image.fromarray(source.pixels(white_level)))
    except (OSError, BadRequestError):
        return None


def _padded(picture: Image.Image) -> Image.Image:
    return ImageOps.pad(picture, (SIDE, SIDE), color="whitesmoke")
