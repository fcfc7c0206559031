"""Reads the values of a `[rows, width]` tap straight from its Parquet pages, and verifies their checksums.

pyarrow's checksum of a page costs as much as reading it, and its decoder copies each value twice.
`benchmarks/shuffled_read.py` measures what this file gains over pyarrow.
"""

import io
import os
from collections.abc import Iterator
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from zlib_ng import zlib_ng

ROW_COUNT_MISMATCH = "a tap does not hold one row for each position"

_SPANS_A_READ = 1024  # Linux's limit on the buffers of one preadv
_HEADER_BYTES = 256
"""A page's header is shorter, unless it holds statistics."""
# The numbers of Thrift's compact types, and of the fields of Parquet's PageHeader and its data headers.
_TRUE, _FALSE, _I32, _STRUCT = 1, 2, 5, 12
_SIZE, _CRC, _VERSION_1, _VERSION_2 = 3, 4, 5, 8
_COUNT, _LEVEL_BYTES = 1, 5


class _Page(NamedTuple):
    header_bytes: int
    size: int
    checksum: int | None
    values: int
    level_bytes: int
    """The size of the definition levels, which precede the values and mark the nulls."""


_Run = list[tuple[_Page, list[int]]]
"""Consecutive pages, each with the sizes of its values."""


def is_plain(chunk: pq.ColumnChunkMetaData) -> bool:
    """Whether a column chunk is uncompressed, as vlmtap writes it. Another tool may have rewritten it."""
    bare = chunk.compression == "UNCOMPRESSED" and not (chunk.has_dictionary_page or chunk.is_stats_set)
    return bare and set(chunk.encodings) == {"PLAIN", "RLE"}


def read_pages(
    file: pa.NativeFile | io.RawIOBase, chunk: pq.ColumnChunkMetaData, lengths: list[int], run_bytes: int = 0
) -> Iterator[tuple[int, memoryview]]:
    """Yield the number of values in each run of a plain chunk's pages, and their concatenated bytes.

    `lengths` has the expected size in bytes of every value in the chunk. A run has as many pages as fit in
    `run_bytes`, and at least one.
    """
    start, size = chunk.data_page_offset, chunk.total_compressed_size
    if not isinstance(file, pa.OSFile):  # Fetch the chunk at once, since each read would be a request.
        file.seek(start)
        file, start = pa.BufferReader(file.read(size)), 0
    for run_start, run in _find_runs(file, start, start + size, lengths, run_bytes):
        yield sum(page.values for page, _ in run), _values(file, run_start, run)


def _find_runs(
    file: pa.NativeFile, start: int, end: int, lengths: list[int], run_bytes: int
) -> list[tuple[int, _Run]]:
    """Parse all headers, and return each run with its offset.

    This comes first because copying a page evicts the interpreter from the CPU's cache, and slows it down.
    """
    runs: list[tuple[int, _Run]] = []
    done = 0
    while start < end:
        page = _page(file.read_at(_HEADER_BYTES, start))
        own = lengths[done : done + page.values]
        if len(own) != page.values or page.level_bytes + 4 * len(own) + sum(own) != page.size:
            raise pa.ArrowInvalid(ROW_COUNT_MISMATCH)
        stop = start + page.header_bytes + page.size
        if not runs or stop - runs[-1][0] > run_bytes:
            runs.append((start, []))
        runs[-1][1].append((page, own))
        start, done = stop, done + page.values
    return runs


def _values(file: pa.NativeFile, start: int, run: _Run) -> memoryview:
    """Read and verify the values of consecutive pages as one contiguous buffer.

    In the file, each value follows its 4-byte length. A scatter read sends those to another buffer.
    """
    lengths = [length for _, own in run for length in own]
    values, prefixes = memoryview(pa.allocate_buffer(sum(lengths))), memoryview(bytearray(4 * len(lengths)))
    edges = enumerate(pairwise(accumulate(lengths, initial=0)))
    for page, own in run:
        spans = [memoryview(bytearray(page.header_bytes)), memoryview(bytearray(page.level_bytes))]
        for number, (first, end) in islice(edges, len(own)):
            spans += prefixes[4 * number : 4 * number + 4], values[first:end]
        _read_page(file, start, page, spans)
        start += page.header_bytes + page.size
    if prefixes.cast("I").tolist() != lengths:
        raise pa.ArrowInvalid(ROW_COUNT_MISMATCH)
    return values


def _read_page(file: pa.NativeFile, start: int, page: _Page, spans: list[memoryview]) -> None:
    """Read a page into `spans`, of which the first is for its header, and verify it while it is cached."""
    if _read_into(file, start, spans) != page.header_bytes + page.size:
        raise pa.ArrowInvalid("a page is cut short")
    checksum = 0
    for span in spans[1:]:
        checksum = zlib_ng.crc32(span, checksum)
    if page.checksum is not None and page.checksum % 2**32 != checksum:
        raise pa.ArrowInvalid("a page fails its checksum")


def _read_into(file: pa.NativeFile, start: int, spans: list[memoryview]) -> int:
    if not isinstance(file, pa.OSFile):
        file.seek(start)
        return sum(map(file.readinto, spans))
    done = 0
    for first in range(0, len(spans), _SPANS_A_READ):
        done += os.preadv(file.fileno(), spans[first : first + _SPANS_A_READ], start + done)
    return done


def _page(data: bytes) -> _Page:
    try:
        header, end = _struct(data, 0)
        if about := header.get(_VERSION_2):
            level_bytes = about[_LEVEL_BYTES]
        else:
            about, level_bytes = header[_VERSION_1], 4 + int.from_bytes(data[end : end + 4], "little")
        if about[_COUNT] > 0 and level_bytes >= 0:
            return _Page(end, header[_SIZE], header.get(_CRC), about[_COUNT], level_bytes)
    except (LookupError, TypeError, AttributeError):
        pass
    raise pa.ArrowInvalid("a page's header is damaged")


def _struct(data: bytes, at: int) -> tuple[dict[int, Any], int]:
    """Parse a Thrift struct of integers and structs. Return its fields by number, and its end offset."""
    fields: dict[int, Any] = {}
    number = 0
    while data[at]:
        step, kind = divmod(data[at], 16)
        number += step
        at += 1
        if kind not in (_TRUE, _FALSE):
            fields[number], at = {_I32: _integer, _STRUCT: _struct}[kind](data, at)
    return fields, at + 1


def _integer(data: bytes, at: int) -> tuple[int, int]:
    zigzag = shift = 0
    while True:
        zigzag |= (data[at] & 127) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 128:
            return (zigzag >> 1) ^ -(zigzag & 1), at
