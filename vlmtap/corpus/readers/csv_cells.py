"""Splits CSV lines into cells with the `csv` module, so that a stray quote spoils only its own line."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial

from vlmtap.corpus.columns.blobs import is_inline
from vlmtap.corpus.file_types import is_reference, is_video, without_caption_number
from vlmtap.corpus.readers.text import TextChunk, lines_of
from vlmtap.io.locations import is_url

_MAX_CELL = 64 << 20  # A cell may hold an image in base64.

CsvRow = tuple[int, list[str] | None]
"""A row's first line number and its cells. The cells are None if a quote is never closed."""


def split_rows(
    lines: Iterable[str], number: int, delimiter: str, more: Iterator[TextChunk]
) -> Iterator[CsvRow]:
    """Yield the rows that are not blank. If `lines` end inside a quoted cell, continue with `more`."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL))
    waiting, taken = deque(lines), list[str]()

    def feed() -> Iterator[str]:
        while waiting or (chunk := next(more, None)):
            if not waiting and chunk:
                waiting.extend(lines_of([chunk]))
            # Files that were joined have byte-order marks inside, and DOS ends a file with Ctrl-Z.
            line = waiting.popleft()
            taken.append(line if taken else line.lstrip("\ufeff\x1a"))
            yield taken[-1]

    open_reader = partial(csv.reader, delimiter=delimiter, skipinitialspace=True, strict=True)
    reader = open_reader(feed())
    while waiting:
        try:
            cells: list[str] | None = next(reader)
        except csv.Error:
            cells = None
        if cells is None or _swallows_rows(taken, len(cells), delimiter):
            waiting.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells, reader = _split_loosely(taken[0], delimiter), open_reader(feed())
        if cells is None or (cells := _trimmed(cells, "".join(taken))):
            yield number, cells
        number += len(taken)
        taken.clear()


def holds_media(cell: str) -> bool:
    """Whether a cell names or holds an image, a video or embeddings."""
    path = without_caption_number(cell)
    return is_reference(path) or is_video(path) or path.endswith((".npy", ".safetensors")) or is_inline(cell)


def _trimmed(cells: list[str], text: str) -> list[str]:
    """Drops the spaces around cells that are not quoted, and the empty cells at the row's end."""
    cells = [
        cell if (bare := cell.strip()) == cell or '"{}"'.format(cell.replace('"', '""')) in text else bare
        for cell in cells
    ]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _split_loosely(line: str, delimiter: str) -> list[str] | None:
    if delimiter == "\t":  # Most TSV writers never quote, so a quote is part of the text.
        return line.split("\t")
    if line.count('"') % 2:
        return None
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _swallows_rows(lines: list[str], width: int, delimiter: str) -> bool:
    """Whether a cell of several lines is really the rows between two stray quotes."""
    if len(lines) == 1:
        return False
    first, *others = ([cell.strip() for cell in line.split(delimiter)] for line in lines if line.strip())
    # This file's writer uses quoting.
    if any(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in first):
        return False
    full = [cells for cells in others if len(cells) >= width]
    if any(_follows(*pair) for cells in full for pair in zip(first, cells, strict=False)):
        return True
    # Text that is quoted on purpose seldom has a row's worth of tabs in each of its lines.
    has_tabs = delimiter == "\t" and width > 1 and not any(map(holds_media, first))
    return has_tabs and all(len(cells) == width for cells in (first, *others))


def _follows(above: str, below: str) -> bool:
    """Whether two cells look like consecutive values in a column of images or of row numbers."""
    if above.isdecimal() and below.isdecimal():
        return len(above) < 19 > len(below) and int(below) == int(above) + 1
    if '"' in above + below:
        return False
    return holds_media(above) and holds_media(below) and is_url(above) == is_url(below)
