"""Draws a contact sheet of a search: each query, then its hits' images with their scores and ids."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from vlmtap.errors import BadRequestError, UsageError
from vlmtap.tools.search.matches import PatchMatches
from vlmtap.tools.search.pictures import Picture
from vlmtap.tools.search.query_file import Query
from vlmtap.tools.search.ranking import Hit

SIDE = 192
Cell = tuple[Image.Image | None, str, str]
"""A picture, its title and its name."""

_SUFFIXES = (".png", ".jpg", ".jpeg")
_PAGE_SIDE, _CAPTION, _GAP, _COLUMNS = 320, 40, 12, 6
_MOST_PIXELS_HIGH = 65_500
_MARK_COLOUR = (255, 140, 0)
_WEAKEST_MARK, _STRONGEST_MARK = 16, 128


@dataclass(frozen=True)
class QueryResult:
    query: Query
    hits: Sequence[Hit]
    matches: Mapping[str, PatchMatches] = field(default_factory=dict)
    """The patches to mark, by the id of the hit."""


def check_sheet(path: Path, image_root: Path | None, has_meta: bool) -> None:
    """Refuse now what would otherwise fail after the engine's slow start."""
    if path.suffix.lower() not in _SUFFIXES or not path.parent.is_dir():
        raise UsageError(f"cannot write the sheet {path}; name a .png or .jpg file in a folder that exists")
    check_image_root(image_root, has_meta)


def check_image_root(image_root: Path | None, has_meta: bool) -> None:
    if not (has_meta if image_root is None else image_root.is_dir()):
        raise UsageError("a store keeps no pixels; give --image-root, the folder that its paths start from")


def check_sheet_size(queries: int, hits: int) -> None:
    if queries * (hits // _COLUMNS + 1) * (_PAGE_SIDE + _CAPTION + _GAP) > _MOST_PIXELS_HIGH:
        raise UsageError(
            f"a sheet cannot show {hits:,} hits for each of {queries:,} queries; lower --top, or ask fewer"
        )


def draw_sheet(
    path: Path,
    results: Sequence[QueryResult],
    pictures: Mapping[str, Picture],
    white_level: int | None = None,
) -> set[str]:
    """Draw and save the sheet, and return the ids of the hits that have no image."""
    side = _PAGE_SIDE if any(picture.page for picture in pictures.values()) else SIDE
    sections, missing = [], set[str]()
    for result in results:
        query = result.query
        shown = _thumbnail(Picture.at(query.image), side, white_level) if query.image else None
        cells: list[Cell] = [(shown or _card(query.text or "", side), "query", query.name if shown else "")]
        for rank, hit in enumerate(result.hits, 1):
            shown = _thumbnail(pictures[hit.id], side, white_level) if hit.id in pictures else None
            if shown is None:
                missing.add(hit.id)
            elif hit.id in result.matches:
                _mark(shown, result.matches[hit.id], list(result.matches.values()))
            cells.append((shown, f"{rank}." + "".join(f"  {score:.4f}" for score in hit.scores), hit.id))
        sections.append(cells)
    save_grid(path, *sections, side=side)
    return missing


def save_grid(path: Path, *sections: Sequence[Cell], side: int = SIDE) -> None:
    """Save the cells as a grid, in which each section starts a new line."""
    width, height = side + _GAP, side + _CAPTION + _GAP
    lines = [
        cells[first : first + _COLUMNS] for cells in sections for first in range(0, len(cells), _COLUMNS)
    ]
    sheet = Image.new("RGB", (_GAP + max(map(len, lines)) * width, _GAP + len(lines) * height), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for row, line in enumerate(lines):
        for column, (picture, title, name) in enumerate(line):
            left, top = _GAP + column * width, _GAP + row * height
            square = ImageOps.pad(picture or _card("no image", side), (side, side), color="whitesmoke")
            sheet.paste(square, (left, top))
            draw.text((left, top + side + 4), f"{title}\n{_tail(name, font, side)}", "black", font)
    try:
        sheet.save(path)
    except OSError as error:
        raise UsageError(f"cannot write the sheet {path}: {error.strerror or error}") from None


def _thumbnail(picture: Picture, side: int, white_level: int | None) -> Image.Image | None:
    try:
        whole = Image.fromarray(picture.pixels(white_level))
    except (OSError, BadRequestError):
        return None
    scale = side / max(whole.size)
    return whole.resize((max(round(whole.width * scale), 1), max(round(whole.height * scale), 1)))


def _mark(picture: Image.Image, matches: PatchMatches, all_matches: Sequence[PatchMatches]) -> None:
    """Tint the matched patches, on one scale for all of a query's hits."""
    values = np.concatenate([one.similarity.ravel() for one in all_matches])
    low, high = np.nanmin(values), np.nanmax(values)
    square = {"crop": min(picture.size), "pad": max(picture.size)}.get(matches.fit)
    xs, ys = (
        np.linspace(length - (square or length), length + (square or length), count + 1) / 2
        for length, count in zip(picture.size, matches.similarity.shape[::-1], strict=True)
    )
    draw = ImageDraw.Draw(picture, "RGBA")
    for row, column in np.argwhere(np.isfinite(matches.similarity)):
        share = (matches.similarity[row, column] - low) / (high - low) if high > low else 1
        opacity = round(_WEAKEST_MARK + share * (_STRONGEST_MARK - _WEAKEST_MARK))
        left, top, right, bottom = (round(x) for x in (xs[column], ys[row], xs[column + 1], ys[row + 1]))
        draw.rectangle((left, top, max(right - 1, left), max(bottom - 1, top)), (*_MARK_COLOUR, opacity))


def _card(text: str, side: int) -> Image.Image:
    card = Image.new("RGB", (side, side), "whitesmoke")
    lines = textwrap.fill(text, width=side // 9, max_lines=side // 21, placeholder="...")
    ImageDraw.Draw(card).text((8, 8), lines, "black", ImageFont.load_default(15))
    return card


def _tail(name: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont, side: int) -> str:
    """As much of a name's end as fits under its image."""
    name = " ".join(name.split())
    shown = name[-side:]
    while font.getlength(f"...{shown}") > side:
        shown = shown[1:]
    return name if shown == name else f"...{shown}"
