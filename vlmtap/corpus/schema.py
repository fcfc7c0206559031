"""The types that readers yield, and `ROW_SCHEMA`, to which every corpus is converted."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import pyarrow as pa

from vlmtap.errors import UsageError

BLOCK_ROWS = 4096
BLOCK_BYTES = 32 << 20


class Blob(TypedDict, total=False):
    """An image or its embeddings: either the `data` itself, or the `location` to fetch it from."""

    embeddings: str
    """For embeddings, the stage at which they enter the model."""
    data: bytes
    dtype: str
    shape: list[int]
    """If set with `dtype`, `data` is a raw array and not the content of a file."""
    grid: list[int]
    prompt_token_ids: list[int]
    image_index: int
    """For embeddings from a store, the image's index in the prompt `prompt_token_ids`."""
    location: bytes
    """A path or a URL. It is bytes, because a file's name need not be valid Unicode."""
    offset: int
    size: int
    """With `offset`, the byte range of an archive's member."""
    file_size: int
    """The size of the fetched file, if the listing gives it."""
    version: str
    """The modification time or ETag of the file at `location`, if the listing says."""
    zip_crc: int
    """A zip member's CRC-32. If it is set, `offset` points at the member's header."""
    member: bytes
    """The name of an archive's member, if it may have pages."""
    page: int
    """The page of a PDF or a TIFF, counted from 1."""
    file_digest: str
    """For a page whose `data` the row holds, the hash of the whole file. `file_size` is that file's too."""
    is_cut: bool
    """Whether `data` holds only this page."""


@dataclass(frozen=True)
class BlobValue:
    """A value that a reader has already turned into a blob."""

    blob: Blob


class Entry(NamedTuple):
    """One row as a reader yields it, with the file's own column names and values."""

    number: int
    """The line number, or the row's number in its file, counted from 1."""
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
        "member": pa.binary(),
        "page": pa.int32(),
        "file_digest": pa.string(),
        "is_cut": pa.bool_(),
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
"""The schema of converted rows. A corpus with columns of its own has one more column, `meta`."""


def unicode_text(text: str) -> str:
    """Escape lone surrogates, which Arrow rejects. They come from odd file names or JSON escapes."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()
