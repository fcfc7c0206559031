"""Adds to a prompt's layout what the request's `match` and `box` selections need, if it has any."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from vlmtap.actors.families import Family, ImageInput, VisionFamily
from vlmtap.actors.families.regions import WHOLE, Resizing
from vlmtap.actors.preprocess.layout import PromptLayout
from vlmtap.actors.preprocess.text_matches import find_matches
from vlmtap.errors import BadRequestError
from vlmtap.taps.edits import parse_edit
from vlmtap.taps.parser import Box, Match, Selection, parse_tap
from vlmtap.types.request import Request


def with_matches(layout: PromptLayout, request: Request, tokenizer: Any) -> PromptLayout:
    texts = {one.text for one in _selections_of(request) if isinstance(one, Match)}
    if not texts:
        return layout
    return replace(layout, matches=find_matches(texts, layout.token_ids, layout.image_positions, tokenizer))


def with_tile_regions(
    layout: PromptLayout,
    request: Request,
    images: Sequence[ImageInput],
    family: Family,
    processor: Any,
    arguments: dict[str, Any],
) -> PromptLayout:
    """Say which part of its picture each tile shows. `arguments` are the user's for the processor."""
    if not (request.images and any(isinstance(one, Box) for one in _selections_of(request))):
        return layout
    if not isinstance(family, VisionFamily):
        raise BadRequestError("box needs the places of patches, which only a model's family file gives")
    scaler = processor.video_processor if layout.frame_times else processor.image_processor
    options = scaler.to_dict() | arguments

    def regions(image: ImageInput) -> np.ndarray:
        if layout.frame_times:
            if options.get("do_center_crop"):
                raise BadRequestError("box cannot place the patches of a video whose frames are cropped")
            return WHOLE
        if image.picture_size is None:
            raise BadRequestError(
                "box needs the picture, since embeddings do not say how it was cropped or padded; "
                "select their rows by index, as in image/3,7,9"
            )
        tiles = int(image.layout.patches["vision"][:, 0].max()) + 1
        return family.tile_regions(Resizing(*image.picture_size, tiles, image.text, options))

    placed = []
    for image in images:
        tiles = regions(image).copy()
        tiles[:, 2:] = tiles[:, :2] + (tiles[:, 2:] - tiles[:, :2]) * family.tile_coverage
        placed.append(replace(image.layout, tile_regions=tiles))
    return replace(layout, images=tuple(placed))


def _selections_of(request: Request) -> frozenset[Selection]:
    return _selections_in(tuple(request.taps), tuple(request.edit_settings.edits))


@lru_cache(256)
def _selections_in(taps: tuple[str, ...], edits: tuple[str, ...]) -> frozenset[Selection]:
    places = [*map(parse_tap, taps), *(parse_edit(edit).place for edit in edits)]
    return frozenset(one for place in places for one in (*place.selections, *place.queries))
