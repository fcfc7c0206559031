"""What readers yield, and the one schema that every corpus is brought into."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import pyarrow as pa

from vlmtap.errors import UsageError

BLOCK_ROWS = 4096
BLOCK_BYTES = 32 << 20


class Blob(TypedDict, total=False):
    """An image or its embeddings: `data` itself, or where to fetch it."""

    embeddings: str
    """For embeddings, the stage at which they enter the model."""
    data: bytes
    dtype: str
    shape: list[int]
    """With `dtype`, makes `data` a bare array instead of a file."""
    grid: list[int]
    prompt_token_ids: list[int]
    image_index: int
    """For embeddings from a store, the prompt that they were part of, and their place among its images."""
    location: bytes
    """Bytes, because a file's name need not be valid Unicode."""
    offset: int
    size: int
    """With `offset`, the range of an archive's member."""
    file_size: int
    """The length of what a fetch would give, if the listing says."""
    version: str
    """The modification time or ETag of the file at `location`, if the listing says."""
    zip_crc: int
    """Present if `offset` is that of a zip member's header."""


@dataclass(frozen=True)
class BlobValue:
    """A value that a reader has already turned into a blob."""

    blob: Blob


class Entry(NamedTuple):
    """One row, as its file spells it."""

    number: int
    """Its line, or its place among the file's rows, from 1."""
    values: dict[str, Any]
    error: str | None = None


class ParsedLines(NamedTuple):
    """Rows of one line each that pyarrow has parsed, which is many times faster than making entries."""

    table: pa.Table
    first_line: int
    entries: Callable[[], Iterator[Entry]]
    """Parses the same rows one at a time."""


class DamagedFileError(UsageError):
    """A file cannot be read beyond some point."""


_BLOB = pa.struct(
    {
        "embeddings": pa.string(),
        "data": pa.large_binary(),
        "dtype": pa.string(),
        "shape": pa.list_(pa.int64()),
        "grid": pa.list_(pa.int64()),
        "prompt_token_ids": pa.list_(pa.int32()),
        "image_index": pa.int32(),
        "location": pa.binary(),
        "offset": pa.int64(),
        "size": pa.int64(),
        "file_size": pa.int64(),
        "version": pa.string(),
        "zip_crc": pa.int64(),
    }
)

ROW_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "images": pa.list_(_BLOB),
        "prompt": pa.large_string(),
        "messages": pa.large_string(),  # JSON: [[role, [text, or null for an image]]]
        "answer": pa.large_string(),
        "start": pa.float64(),  # A clip's bounds, in seconds.
        "end": pa.float64(),
        "error": pa.string(),
    }
)
"""A corpus with columns of its own has them in one more column, `meta`."""


def unicode_text(text: str) -> str:
    """Text that Arrow accepts: lone surrogates, from odd file names or JSON escapes, are spelled out."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()
