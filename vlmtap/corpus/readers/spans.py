"""Splits a large manifest into byte ranges that separate tasks can read, keeping its line numbers."""

import csv
import io
import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate, islice, pairwise

from vlmtap.corpus.readers import delimited
from vlmtap.corpus.readers.csv_header import Header, read_header
from vlmtap.corpus.readers.json_rows import has_row_per_line
from vlmtap.corpus.readers.text import WHOLE_FILE, FileSpan, encoding_of, read_chunks
from vlmtap.corpus.settings import CorpusSettings
from vlmtap.io import locations

SPAN_BYTES = 32 << 20
_MOST_SPANS = 256
_WINDOW_BYTES = 32 << 10
_ROWS_CHECKED = 4

Map = Callable[[Callable[[FileSpan], int | None], list[FileSpan]], Iterable[int | None]]
"""The built-in `map`, or a parallel equivalent."""


def find_spans(location: str, is_json: bool, settings: CorpusSettings, run: Map = map) -> list[FileSpan]:
    """Split a manifest into spans. A file that is small, compressed, not UTF-8 or a JSON array has one."""
    info = locations.stat(location)
    if not info or info.size <= 2 * SPAN_BYTES or location.lower().endswith(".gz"):
        return [WHOLE_FILE]
    if not encoding_of(locations.read_range(location, 0, 4), settings.encoding).startswith("utf-8"):
        return [WHOLE_FILE]
    header = None if is_json else read_header(location, settings)
    if delimited.shares_images(header) if header else not has_row_per_line(location, settings):
        return [WHOLE_FILE]

    step = max(SPAN_BYTES, math.ceil(info.size / _MOST_SPANS))
    found = {_row_start(location, offset, header) for offset in range(step, info.size, step)}
    starts = [0, *sorted(start for start in found if start < info.size)]
    lines: dict[FileSpan, int | None] = {}
    while True:
        spans = [FileSpan(start, end) for start, end in pairwise([*starts, None])]  # type: ignore[arg-type]
        new = [span for span in spans[:-1] if span not in lines]
        lines.update(zip(new, run(partial(_count_lines, location, header), new), strict=True))
        # Once no span ends inside a quoted cell, each starts at a row, because the first one does.
        if not (wrong := {span.end for span in spans[:-1] if lines[span] is None}):
            firsts = accumulate((lines[span] or 0 for span in spans[:-1]), initial=1)
            return [span._replace(first_line=first) for span, first in zip(spans, firsts, strict=True)]
        starts = [start for start in starts if start not in wrong]


def _count_lines(location: str, header: Header | None, span: FileSpan) -> int | None:
    if header:
        return delimited.count_lines(location, header, span)
    return sum(chunk.next_line - chunk.first_line for chunk in read_chunks(location, None, span))


def _row_start(location: str, offset: int, header: Header | None) -> int:
    """The start of a line after `offset`: if possible, one that does not seem to lie in a quoted cell."""
    with locations.open_file(location) as file:
        file.seek(offset)
        start = offset + len(file.readline())
        lines = io.BytesIO(file.read(_WINDOW_BYTES)).readlines()
    for place in range(len(lines)):
        if header is None or _starts_rows(lines[place:], header):
            return start + sum(map(len, lines[:place]))
    return start


def _starts_rows(lines: list[bytes], header: Header) -> bool:
    rows = csv.reader(
        (line.decode(errors="replace") for line in lines), delimiter=header.delimiter, strict=True
    )
    try:
        return all(len(cells) == len(header.cells) for cells in islice(rows, _ROWS_CHECKED))
    except csv.Error:
        return False
