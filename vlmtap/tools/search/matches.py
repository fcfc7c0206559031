"""Finds the patches of a hit's image that a query's token vectors matched."""

from typing import NamedTuple

import numpy as np

from vlmtap.taps.parser import parse_tap
from vlmtap.types.engine_info import ImageView
from vlmtap.types.record import Column, Record

_WHOLE_IMAGES = ("all", "prompt", "image", "patches")


class PatchMatches(NamedTuple):
    similarity: np.ndarray
    """`[patch rows, patch columns]`: the largest product of a query row whose best patch it is, or NaN."""
    fit: str
    """How that grid lies on the picture, as in `ImageView`."""


def keeps_every_patch(column: Column) -> bool:
    """Whether the tap selects all of an image's patches. Only then do its rows show the size of the grid."""
    return not column.one_row and all(one in _WHOLE_IMAGES for one in parse_tap(column.tap).selections)


def match_patches(query: np.ndarray, record: Record, name: str, view: ImageView) -> PatchMatches | None:
    """Match each of the query's rows to a patch of the record's first image, or return None if it has none.

    If the image was split into tiles, only the tile that shows all of it is searched.
    """
    features = record.features[name]
    image, tile, row, column = record.patches[name].numpy().T
    placed = (image == 0) & (row >= 0)
    if features is None or not placed.any():
        return None
    placed &= tile == (tile[placed].min() if view.tile == "first" else tile[placed].max())
    row, column = row[placed], column[placed]
    products = query @ features.float().numpy()[placed].T
    best = products.argmax(axis=1)
    similarity = np.full((row.max() + 1, column.max() + 1), np.nan)
    np.fmax.at(similarity, (row[best], column[best]), products.max(axis=1))
    return PatchMatches(similarity, view.fit)
