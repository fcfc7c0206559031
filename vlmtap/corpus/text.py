"""Opening a manifest as text, however it was saved."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from vlmtap.corpus.files import open_file
from vlmtap.corpus.schema import DamagedFileError

_FALLBACK = "vlmtap-windows-1252"


def _as_windows_1252(error: Any) -> tuple[str, int]:
    # A file's first accent may come after a gigabyte of ASCII, so its head cannot settle the encoding.
    return error.object[error.start : error.end].decode("cp1252"), error.end


codecs.register_error(_FALLBACK, _as_windows_1252)


@contextmanager
def open_text(location: str, encoding: str | None) -> Iterator[IO[str]]:
    """The file, unzipped if need be, with every line ending as a line feed."""
    with open_file(location) as file:
        stream: Any = gzip.GzipFile(fileobj=file) if location.lower().endswith(".gz") else file
        try:
            found = _unicode_encoding(stream.peek(4)[:4]) or encoding
            yield io.TextIOWrapper(stream, found or "utf-8", "strict" if found else _FALLBACK)
        except UnicodeError as error:
            raise DamagedFileError(f"{location} cannot be decoded ({error}); pass --encoding") from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise DamagedFileError(f"{location} is damaged: {error}") from None


def _unicode_encoding(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if head.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    return {0: "utf-16-be", 1: "utf-16-le"}.get(head.find(b"\0"))
