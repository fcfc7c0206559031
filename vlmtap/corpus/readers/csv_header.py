"""Finds a CSV file's delimiter and its header row, which may follow a title or be missing."""

import re
from dataclasses import dataclass
from itertools import islice

from vlmtap.corpus.columns.guess import known_names
from vlmtap.corpus.columns.roles import plain_name
from vlmtap.corpus.file_types import is_reference
from vlmtap.corpus.readers.csv_cells import holds_media, split_rows
from vlmtap.corpus.readers.text import lines_of, read_chunks
from vlmtap.corpus.settings import CorpusSettings

CODE_FENCE = re.compile(r"```\w*")

_HEAD_LINES = 50
# The path of a file of any kind. A column's name may be dotted too, as in `image.path`.
_FILE_NAME = re.compile(r"\S+\.(?!(path|url|uri|src|name|file|id)$)[a-z0-9]{2,4}", re.I)


@dataclass(frozen=True)
class Header:
    delimiter: str
    cells: list[str]
    """The header's cells, which are all empty if the file has no header."""
    last_line: int
    """The rows start after this line."""
    titles: int
    """The number of rows above the header."""
    first_rows: list[list[str]]

    @property
    def names(self) -> list[str]:
        """The unique, lower-case column names. A column without a name is called `#N`."""
        names: list[str] = []
        for place, cell in enumerate(self.cells, 1):
            name = cell.lstrip("# ").strip().lower()
            names.append(f"{name}#{place}" if not name or name in names else name)
        return names

    @property
    def allows_comments(self) -> bool:
        """Whether lines that start with `#` are comments.

        They are not if the first column may be a prompt.
        """
        if not self.cells or re.search(r"(\b|_)(id|uid|uuid|key)$", self.names[0]):
            return True
        column = [cells[0] for cells in self.first_rows if cells[0]]
        return 2 * sum(cell.isdecimal() or holds_media(cell) for cell in column) > len(column)


def read_header(location: str, settings: CorpusSettings) -> Header:
    head = list(islice(lines_of(read_chunks(location, settings.encoding)), _HEAD_LINES))
    known = known_names(settings)
    extension = location.lower().removesuffix(".gz").rpartition(".")[2]
    headers = [_find(head, mark, known) for mark in (",;\t|" if extension == "csv" else "\t,;|")]
    if extension == "txt" and not any(_count_known(header.cells, known) for header in headers):
        # A bare list keeps the commas and spaces in its paths. Otherwise a label may follow a space.
        lines = [line.strip() for line in head if line.strip()]
        is_bare = 2 * sum(map(holds_media, lines)) > len(lines)
        headers = headers[:1] if is_bare else [*headers, _find(head, " ", known)]
    return max(headers, key=lambda header: _fit(header, known))


def looks_like_comment(cells: list[str]) -> bool:
    return len(cells) == 1 and cells[0].startswith(("#", "```")) and not is_reference(cells[0])


def _find(head: list[str], delimiter: str, known: set[str]) -> Header:
    every = [(number, cells) for number, cells in split_rows(head, 1, delimiter, iter(())) if cells]
    rows = [(number, cells) for number, cells in every if not looks_like_comment(cells)]
    line, cells = _header_row(rows, known)
    titles = sum(number < line for number, _ in every) + bool(line and not any(cells))
    last_line = line + sum(cell.count("\n") for cell in cells)
    return Header(delimiter, cells, last_line, titles, [row for number, row in rows if number > line])


def _header_row(rows: list[tuple[int, list[str]]], known: set[str]) -> tuple[int, list[str]]:
    """Return the header's line number and cells.

    Among the rows above the first one with an image, it has the most known names, and then the most cells.
    """
    candidates = []
    for number, cells in rows:
        if not any(map(holds_media, cells)):
            candidates.append((_count_known(cells, known), sum(map(bool, cells)), -number, cells))
        elif candidates or len(rows) == 1 or any(map(holds_media, rows[1][1])):
            break  # The data has begun, unless this is a title that cites a URL.
    unnamed = [""] * max((len(cells) for _, cells in rows), default=0)
    if not candidates:
        return 0, unnamed
    names, _, place, cells = max(candidates)
    data = [row for _, row in rows[len(candidates) :]]
    if not names and data:
        if all(len(row) > len(cells) and holds_media(row[0]) for row in data):
            return rows[len(candidates) - 1][0], unnamed  # It is only a title.
        if any(_FILE_NAME.fullmatch(a) and holds_media(b) for a, b in zip(cells, data[0], strict=False)):
            return 0, unnamed  # It is a row, whose file has an unusual extension.
    return -place, cells


def _fit(header: Header, known: set[str]) -> tuple[int, bool, int, int]:
    """Score a delimiter: by known names in the header, then paths in cells, then rows of equal length."""
    rows, width, names = header.first_rows, len(header.cells), _count_known(header.cells, known)
    even = sum(len(cells) == width for cells in rows) if width > 1 or names else len(rows) // 2
    return names, any(holds_media(cell) for cells in rows for cell in cells), even, width


def _count_known(cells: list[str], known: set[str]) -> int:
    return sum(plain_name(cell) in known for cell in cells)
