"""Draws a contact sheet of a search: the query, then each hit's image with its cosine and id."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from vlmtap.errors import BadRequestError, UsageError
from vlmtap.io.images import decode_image
from vlmtap.tools.search.neighbours import Hit

_SUFFIXES = (".png", ".jpg", ".jpeg")
SIDE, _CAPTION, _GAP, _COLUMNS = 192, 40, 12, 6


def check_sheet(path: Path, image_root: Path | None, has_meta: bool) -> None:
    """Refuse now what would otherwise fail after the engine's slow start."""
    if path.suffix.lower() not in _SUFFIXES or not path.parent.is_dir():
        raise UsageError(f"cannot write the sheet {path}; name a .png or .jpg file in a folder that exists")
    if not (has_meta if image_root is None else image_root.is_dir()):
        raise UsageError("a store keeps no pixels; give --image-root, the folder that its paths start from")


def draw_sheet(
    path: Path,
    query: Path | str,
    hits: Sequence[Hit],
    files: Sequence[Path | None],
    white_level: int | None = None,
) -> int:
    """Draw and save the sheet, and return how many hits have no image. `query` is a file or a text."""
    pictures = [_thumbnail(file, white_level) if file else None for file in files]
    if isinstance(query, Path):
        cells = [(_thumbnail(query, white_level), "query", query.name)]
    else:
        cells = [(_card(query), "query", "")]
    for rank, (hit, picture) in enumerate(zip(hits, pictures, strict=True), 1):
        cells.append((picture, f"{rank}.  {hit.cosine:.4f}", hit.id))
    save_grid(path, cells)
    return sum(picture is None for picture in pictures)


def save_grid(path: Path, cells: Sequence[tuple[Image.Image | None, str, str]]) -> None:
    """Save square pictures in a grid, each above its title and id."""
    width, height = SIDE + _GAP, SIDE + _CAPTION + _GAP
    columns = min(len(cells), _COLUMNS)
    sheet = Image.new("RGB", (_GAP + columns * width, _GAP + -(-len(cells) // columns) * height), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for index, (picture, title, name) in enumerate(cells):
        left, top = _GAP + index % columns * width, _GAP + index // columns * height
        sheet.paste(picture or _card("no image"), (left, top))
        draw.text((left, top + SIDE + 4), f"{title}\n{_tail(name, font)}", "black", font)
    try:
        sheet.save(path)
    except OSError as error:
        raise UsageError(f"cannot write the sheet {path}: {error.strerror or error}") from None


def _thumbnail(path: Path, white_level: int | None) -> Image.Image | None:
    try:
        picture = Image.fromarray(decode_image(path.read_bytes(), white_level))
    except (OSError, BadRequestError):
        return None
    scale = SIDE / max(picture.size)
    fitted = picture.resize((max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)))
    return ImageOps.pad(fitted, (SIDE, SIDE), color="whitesmoke")


def _card(text: str) -> Image.Image:
    card = Image.new("RGB", (SIDE, SIDE), "whitesmoke")
    lines = textwrap.fill(text, width=22, max_lines=9, placeholder="...")
    ImageDraw.Draw(card).text((8, 8), lines, "black", ImageFont.load_default(15))
    return card


def _tail(name: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont) -> str:
    """As much of a name's end as fits under its image."""
    name = " ".join(name.split())
    shown = name[-SIDE:]
    while font.getlength(f"...{shown}") > SIDE:
        shown = shown[1:]
    return name if shown == name else f"...{shown}"
