"""CSV, TSV and plain lists of paths or URLs. Every cell stays text."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice

from vlmtap.corpus.blobs import is_inline
from vlmtap.corpus.columns import plain_name
from vlmtap.corpus.files import is_reference, is_url, without_caption_number
from vlmtap.corpus.guess import KNOWN_NAMES
from vlmtap.corpus.schema import Entry
from vlmtap.corpus.settings import CorpusSettings
from vlmtap.corpus.shared_images import with_shared_images
from vlmtap.corpus.text import open_text

_HEAD_LINES = 50
_MAX_CELL = 64 << 20  # a cell may hold an image in base64

Line = tuple[int, list[str] | None]
"""A row's first line number, and its cells unless its quotes are unbalanced."""


def read_delimited(location: str, settings: CorpusSettings) -> Iterator[Entry]:
    return with_shared_images(partial(_entries, location, settings))


def _entries(location: str, settings: CorpusSettings) -> Iterator[Entry]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL))
    known = KNOWN_NAMES | {
        plain_name(name)
        for name in (*settings.named_columns, *settings.template_columns)
        if name[:1] not in "#"
    }
    with open_text(location, settings.encoding) as file:
        head = list(islice(file, _HEAD_LINES))
        delimiter = _find_delimiter(head, location.lower().removesuffix(".gz").rpartition(".")[2], known)
        header_line, header = _find_header(list(_split(head, delimiter)), known)
        names = _names(header)
        for number, cells in _split(chain(head, file), delimiter):
            if number <= header_line or cells == header:  # files that were joined repeat their header
                continue
            if cells is None:
                yield Entry(number, {}, f"line {number} has a quote that is never closed")
                continue
            values = {
                name: cell or None for name, cell in zip(names, cells, strict=False) if cell or name[0] != "#"
            }
            too_long = len(cells) > len(names)
            error = f"line {number} has {len(cells)} cells for {len(names)} columns; quote any {delimiter!r}"
            yield Entry(number, values, error if too_long else None)


def _split(lines: Iterable[str], delimiter: str) -> Iterator[Line]:
    """Rows that are not blank or comments. A stray quote spoils its own line only."""
    source, again, taken = iter(lines), deque[str](), list[str]()

    def feed() -> Iterator[str]:
        while (line := again.popleft() if again else next(source, None)) is not None:
            taken.append(line)
            yield line

    number = 1
    reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        cells: list[str] | None
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            cells = None
        if cells is None or _swallows_rows(taken, len(cells), delimiter):
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells = _split_loosely(taken[0], delimiter)
            reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True)
        if cells is not None:
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
        if cells is None or (cells and not _is_comment(cells)):
            yield number, cells
        number += len(taken)
        taken.clear()


def _swallows_rows(lines: list[str], width: int, delimiter: str) -> bool:
    """Whether a cell of several lines is really the rows between two stray quotes."""
    if len(lines) == 1:
        return False
    first, *others = ([cell.strip() for cell in line.split(delimiter)] for line in lines if line.strip())
    if any(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in first):  # Its writer does quote.
        return False
    full = [cells for cells in others if len(cells) >= width]
    if any(_follows(*pair) for cells in full for pair in zip(first, cells, strict=False)):
        return True
    # Text that is quoted on purpose seldom has a row's worth of tabs in each of its lines.
    has_tabs = delimiter == "\t" and width > 1 and not any(map(_names_image, first))
    return has_tabs and all(len(cells) == width for cells in (first, *others))


def _follows(above: str, below: str) -> bool:
    """Whether two cells look like neighbours in a column of images, or of row numbers."""
    if above.isdecimal() and below.isdecimal():
        return len(above) < 19 > len(below) and int(below) == int(above) + 1
    if '"' in above + below:
        return False
    return _names_image(above) and _names_image(below) and is_url(above) == is_url(below)


def _names_file(cell: str) -> bool:
    return is_reference(without_caption_number(cell))


def _names_image(cell: str) -> bool:
    return _names_file(cell) or is_inline(cell)


def _split_loosely(line: str, delimiter: str) -> list[str] | None:
    if delimiter == "\t":  # most TSV writers never quote, so a quote is part of the text
        return line.split("\t")
    if line.count('"') % 2:
        return None
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _is_comment(cells: list[str]) -> bool:
    return len(cells) == 1 and cells[0].startswith(("#", "```")) and not is_reference(cells[0])


def _find_header(lines: list[Line], known: set[str]) -> tuple[int, list[str]]:
    """The header's line and cells, past any title. A file without one gets line 0 and blank names."""
    rows = [(number, cells) for number, cells in lines if cells]
    candidates = []
    for number, cells in rows:
        names = sum(plain_name(cell) in known for cell in cells)
        if not any(map(_names_file, cells)):
            candidates.append((names, sum(map(bool, cells)), -number, cells))
        elif candidates or len(rows) == 1 or any(map(_names_file, rows[1][1])):
            break  # the data has begun, unless this is a title that cites a URL
    widest = max((len(cells) for _, cells in rows), default=0)
    if not candidates:
        return 0, [""] * widest
    names, _, place, cells = max(candidates)
    data = [row for _, row in rows[len(candidates) :]]
    if not names and data and all(len(row) > len(cells) and _names_file(row[0]) for row in data):
        return rows[len(candidates) - 1][0], [""] * widest  # It is only a title.
    return -place, cells


def _find_delimiter(head: list[str], extension: str, known: set[str]) -> str:
    marks = ",;\t|" if extension == "csv" else "\t,;|"
    if extension == "txt" and not any(_score(head, mark, known)[0] for mark in marks):
        # A bare list keeps the commas and spaces in its paths. Otherwise a label may follow a space.
        lines = [line for line in head if line.strip()]
        marks = "\t" if 2 * sum(map(is_reference, lines)) > len(lines) else marks + " "
    return max(marks, key=lambda mark: _score(head, mark, known))


def _score(head: list[str], delimiter: str, known: set[str]) -> tuple[int, bool, int, int]:
    """How well a delimiter fits: known names in the header, then paths in cells, then even rows."""
    lines = list(_split(head, delimiter))
    start, header = _find_header(lines, known)
    rows = [cells for number, cells in lines if number > start and cells]
    names = sum(plain_name(cell) in known for cell in header)
    fitting = sum(len(cells) == len(header) for cells in rows)
    references = any(_names_file(cell) for cells in rows for cell in cells)
    return names, references, fitting if len(header) > 1 or names else len(rows) // 2, len(header)


def _names(header: list[str]) -> list[str]:
    """Lower-case names, none twice. A column without a name is `#N`."""
    names: list[str] = []
    for place, cell in enumerate(header, 1):
        name = cell.lstrip("\ufeff# ").lower()
        names.append(f"{name}#{place}" if not name or name in names else name)
    return names
