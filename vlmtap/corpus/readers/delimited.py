"""Reads CSV, TSV and plain lists of paths or URLs. Every cell stays text.

pyarrow parses each chunk in which every line is one regular row. The `csv` module parses the other chunks, so
that a bad row gets its own error.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from vlmtap.corpus.columns.blobs import is_inline, parse_list_cell
from vlmtap.corpus.file_types import is_reference
from vlmtap.corpus.readers.csv_cells import split_rows
from vlmtap.corpus.readers.csv_header import CODE_FENCE, Header, looks_like_comment, read_header
from vlmtap.corpus.readers.text import WHOLE_FILE, FileSpan, TextChunk, lines_of, read_chunks
from vlmtap.corpus.schema import DamagedFileError, Entry, ParsedLines
from vlmtap.corpus.settings import CorpusSettings
from vlmtap.corpus.skipped import Skipped

_COMMENT, _REPEATED_HEADER = "comment", "repeated header"
_SPACES = r"\s\x0b\x1c-\x1f\x{85}\pZ"  # What `str.strip` removes.

_LONGEST_INDEX = 64


def read_delimited(
    location: str, settings: CorpusSettings, skipped: Skipped, span: FileSpan = WHOLE_FILE
) -> Iterator[Entry | ParsedLines]:
    header = read_header(location, settings)
    if header.titles and not span.start:
        skipped.rows["above the header"] += header.titles
    read = partial(_read, location, settings.encoding, span, header)
    for item in with_shared_images(partial(read, False)) if shares_images(header) else read(True):
        if isinstance(item, Entry) and item.error in (_COMMENT, _REPEATED_HEADER):
            skipped.rows[item.error] += 1
        else:
            yield item


def shares_images(header: Header) -> bool:
    """Whether a row may refer to the image of any other row, as in VLMEvalKit's tables."""
    if not {"index", "image"} <= set(names := header.names):
        return False
    place = names.index("image")
    return not all(place < len(cells) and is_reference(cells[place]) for cells in header.first_rows)


def count_lines(location: str, header: Header, span: FileSpan) -> int | None:
    """The number of lines in a span that starts at a row, or None if the span ends inside a quoted cell."""
    lines, ran_out = 0, False

    def counted() -> Iterator[TextChunk]:
        nonlocal lines, ran_out
        for chunk in read_chunks(location, None, span):
            lines = chunk.next_line - 1
            yield chunk
        ran_out = True

    chunks = counted()
    for chunk in chunks if span.start else _below(chunks, header.last_line):
        if '"' in chunk.text and not _is_regular(chunk, header.delimiter):
            for _ in split_rows(lines_of([chunk]), 1, header.delimiter, chunks):
                pass
            if ran_out and span.end is not None:
                return None
    return lines


def _read(
    location: str, encoding: str | None, span: FileSpan, header: Header, batches: bool
) -> Iterator[Any]:
    chunks = _below(read_chunks(location, encoding, span), header.last_line)
    for chunk in chunks:
        if batches and (table := _parse_regular(chunk, header)) is not None:
            yield ParsedLines(table, chunk.first_line, partial(_entries, chunk, header, iter(())))
        else:
            yield from _entries(chunk, header, chunks)


def _below(chunks: Iterator[TextChunk], line: int) -> Iterator[TextChunk]:
    for chunk in chunks:
        if chunk.first_line > line:
            yield chunk
        elif text := chunk.text.split("\n", line + 1 - chunk.first_line)[-1]:
            yield TextChunk(line + 1, chunk.next_line, text, text.encode())


def _entries(chunk: TextChunk, header: Header, more: Iterator[TextChunk]) -> Iterator[Entry]:
    names, delimiter, allows_comments = header.names, header.delimiter, header.allows_comments
    for number, cells in split_rows(lines_of([chunk]), chunk.first_line, delimiter, more):
        if cells is None:
            yield Entry(number, {}, f"line {number} has a quote that is never closed")
        elif cells == header.cells:  # Files that were joined repeat it.
            yield Entry(number, {}, _REPEATED_HEADER)
        elif looks_like_comment(cells) and (allows_comments or CODE_FENCE.fullmatch(cells[0])):
            yield Entry(number, {}, _COMMENT)
        else:
            named = zip(names, cells, strict=False)
            values = {name: cell or None for name, cell in named if cell or name[0] != "#"}
            if len(cells) > len(names):
                cause = f"has {len(cells)} cells for {len(names)} columns; quote any {delimiter!r}"
                yield Entry(number, values, f"line {number} {cause}")
            else:
                yield Entry(number, values)


def _parse_regular(chunk: TextChunk, header: Header) -> pa.Table | None:
    """Parse a chunk with pyarrow. Return None unless the result is sure to equal that of `_entries`."""
    if not header.cells or not _is_regular(chunk, header.delimiter):
        return None
    names = header.names
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(chunk.utf8),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(chunk.utf8) + 1),
            pyarrow.csv.ParseOptions(delimiter=header.delimiter),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid:  # A row has too few or too many cells.
        return None
    return None if pc.index(table[0], header.cells[0]).as_py() >= 0 else table


def _is_regular(chunk: TextChunk, delimiter: str) -> bool:
    """Whether each line is one row, with no stray quote, no cell to trim, and nothing like a comment."""
    mark = f"\\x{ord(delimiter):02x}"
    quoted = r'([^"\n]|"")*"'
    bare = rf"([^{mark}\n]*[^{mark}{_SPACES}])?"
    first = rf'("([^"#`\n]|""){quoted}|[^"#`\x{{feff}}\x1a{mark}{_SPACES}]{bare})'
    other = rf'("{quoted}|[^"{mark}{_SPACES}]{bare})?'
    text = pa.array([chunk.utf8], pa.large_binary()).view(pa.large_string())
    pattern = rf"^(?:{first}({mark}{other})*\n)*$"
    return delimiter != " " and pc.match_substring_regex(text, pattern)[0].as_py()


def with_shared_images(read: Callable[[], Iterator[Entry]]) -> Iterator[Entry]:
    """Yield the rows, replacing a reference to another row's `index` with that row's image.

    The file is read again only if it has such a reference, and only the shared images are kept in memory.
    """

    @cache
    def shared() -> dict[str, str]:
        wanted, images = set(), {}
        with suppress(DamagedFileError):  # The pass that yields rows reports it.
            for entry in read():
                wanted.add(_pointer(entry))
        with suppress(DamagedFileError):
            for entry in read():
                index, image = _whole(entry.values.get("index")), entry.values.get("image")
                if index and index in wanted and image and _is_held(image):
                    images[index] = image
        return images

    for entry in read():
        if (index := _pointer(entry)) and index in shared():
            entry.values["image"] = shared()[index]
        yield entry


def _pointer(entry: Entry) -> str | None:
    cell = entry.values.get("image") if "index" in entry.values else None
    return _whole(cell) if cell and len(cell) <= _LONGEST_INDEX and not is_reference(cell) else None


def _whole(index: str | None) -> str | None:
    return index and index.removesuffix(".0")  # as pandas writes a number in a column that has a gap


def _is_held(cell: str) -> bool:
    images = parse_list_cell(cell)
    return is_inline(str(images[0]) if isinstance(images, list) else cell)
