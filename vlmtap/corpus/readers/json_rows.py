"""Reads JSON Lines and JSON files of any length. pyarrow parses flat lines, and `json` the rest."""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from vlmtap.corpus.readers.csv_cells import holds_media
from vlmtap.corpus.readers.json_layouts import is_conversation, rows_in_object
from vlmtap.corpus.readers.text import WHOLE_FILE, FileSpan, TextChunk, lines_of, read_chunks
from vlmtap.corpus.schema import DamagedFileError, Entry, ParsedLines
from vlmtap.corpus.settings import CorpusSettings
from vlmtap.corpus.skipped import Skipped

_DECODER = json.JSONDecoder(strict=False)
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff\x1a]+|(?://|#)[^\n]*\n|```(?:[^\n]*\n|\Z))*")
_TURNS = re.compile(r'\[\s*\{\s*"(from|role|value|content)"')
_FLAT_TYPES = (pa.string(), pa.int64(), pa.float64(), pa.bool_(), pa.null(), pa.list_(pa.string()))


def read_json(
    location: str, settings: CorpusSettings, skipped: Skipped, span: FileSpan = WHOLE_FILE
) -> Iterator[Entry | ParsedLines]:
    if span != WHOLE_FILE or has_row_per_line(location, settings):
        for chunk in read_chunks(location, settings.encoding, span):
            entries = partial(_line_entries, chunk, skipped)
            table = _parse_flat(chunk)
            yield from entries() if table is None else [ParsedLines(table, chunk.first_line, entries)]
        return
    values = _values(read_chunks(location, settings.encoding, whole_lines=False), location)
    head = list(islice(values, 2))
    rows: Any = (value for value, _ in chain(head, values))
    match head:
        case [(dict() as document, False)]:
            rows = rows_in_object(document, location, settings)
    yield from (_entry(number, row) for number, row in enumerate(rows, 1))


def has_row_per_line(location: str, settings: CorpusSettings) -> bool:
    """Whether the file is JSON Lines. An array or an indented object is often saved as `.jsonl` too."""
    name = location.lower().removesuffix(".gz")
    chunk = next(read_chunks(location, settings.encoding, whole_lines=False), None)
    head = chunk.text.lstrip() if chunk else ""
    if _TURNS.match(head):
        try:
            return is_conversation(_DECODER.decode(head.partition("\n")[0]))
        except json.JSONDecodeError:
            return False
    return name.endswith((".jsonl", ".ndjson")) and not head.startswith(("[", "{\n"))


def _entry(number: int, value: Any) -> Entry:
    if isinstance(value, dict):
        return Entry(number, value)
    if isinstance(value, str) and holds_media(value):
        return Entry(number, {"image": value})
    if is_conversation(value):
        return Entry(number, {"messages": value})
    return Entry(number, {}, f"row {number} must be a JSON object, not {value!r:.60}")


def _line_entries(chunk: TextChunk, skipped: Skipped) -> Iterator[Entry]:
    for number, line in enumerate(lines_of([chunk]), chunk.first_line):
        text = line.strip(" \t\n,\ufeff\x1a")
        if text.startswith(("#", "//", "```")):
            skipped.rows["comment"] += 1
        elif text:
            try:
                yield _entry(number, _DECODER.decode(text))
            except json.JSONDecodeError as error:
                yield Entry(number, {}, f"line {number} is not JSON: {error.msg}, at column {error.colno}")


def _parse_flat(chunk: TextChunk) -> pa.Table | None:
    """The chunk as a table, if each line is an object whose values Arrow holds exactly."""
    lines = chunk.next_line - chunk.first_line
    if not chunk.utf8.startswith(b"{") or chunk.utf8.count(b"\n{") != lines - 1:
        return None
    try:
        first = _DECODER.raw_decode(chunk.text)[0]
        if any(isinstance(value, dict) or is_conversation(value) for value in first.values()):
            return None
        # Without a schema, pyarrow turns text that looks like a date into a timestamp.
        texts = pa.schema({name: pa.string() for name, value in first.items() if isinstance(value, str)})
        table = pyarrow.json.read_json(
            pa.py_buffer(chunk.utf8),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(chunk.utf8) + 1),
            pyarrow.json.ParseOptions(explicit_schema=texts),
        )
        table.validate(full=True)
        table = table.select(list(dict.fromkeys([*first, *table.column_names])))
    except (ValueError, pa.ArrowException):  # `json` reads the chunk instead, and names any bad line.
        return None
    floats = (column for column in table.columns if column.type == pa.float64())
    rounded = any(pc.any(pc.greater_equal(pc.abs(column), 2.0**53)).as_py() for column in floats)
    is_flat = all(kind in _FLAT_TYPES for kind in table.schema.types)
    return table if is_flat and not rounded and len(table) == lines else None


def _values(chunks: Iterator[TextChunk], location: str) -> Iterator[tuple[Any, bool]]:
    """Each item of a top-level array, or each top-level value, and whether it lies in an array.

    This feeds `json` one value at a time. ijson would refuse the `NaN` that `json.dump` writes.
    """
    text, position, lines_before = "", 0, 0
    in_array = at_end = False
    last_failure = None
    while True:
        start = position
        position = _BETWEEN_VALUES.match(text, position).end()  # type: ignore[union-attr]
        if text.startswith("]" if in_array else "[", position):
            in_array, position, last_failure = not in_array, position + 1, None
            continue
        try:
            value, end = _DECODER.raw_decode(text, position)
            if end < len(text) or at_end:  # Otherwise a number may go on in the next chunk.
                position, last_failure = end, None
                yield value, in_array
                continue
        except json.JSONDecodeError as error:
            if at_end and position == len(text) and not in_array:
                return
            # A value that was only cut off fails at a later place once there is more text.
            failure = (error.pos - start, error.msg)
            if at_end or (failure == last_failure and not error.msg.startswith("Unterminated")):
                reason = "it is cut short" if position == len(text) else error.msg
                line = lines_before + error.lineno
                raise DamagedFileError(f"{location} is not valid JSON at line {line}: {reason}") from None
            last_failure = failure
        # The text grows fourfold, so that one huge value is not parsed again for every chunk.
        more, wanted = [], 3 * (len(text) - start) + 16
        while wanted > 0 and (chunk := next(chunks, None)):
            more.append(chunk.text)
            wanted -= len(chunk.text)
        lines_before += text.count("\n", 0, start)
        text, position, at_end = "".join([text[start:], *more]), 0, not more
