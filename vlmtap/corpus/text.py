"""Opening a manifest as text, however it was saved."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from vlmtap.corpus.files import open_corpus_file
from vlmtap.corpus.schema import DamagedFileError

_FALLBACK = "vlmtap-windows-1252"


def _as_windows_1252(error: Any) -> tuple[str, int]:
    # A file's first accent may come after a gigabyte of ASCII, so its head cannot settle the encoding.
    return error.object[error.start : error.end].decode("cp1252"), error.end


codecs.register_error(_FALLBACK, _as_windows_1252)


@contextmanager
def open_text(location: str, encoding: str | None, not_utf8: str = _FALLBACK) -> Iterator[IO[str]]:
    """The file, unzipped if need be, with every line ending as a line feed."""
    with open_corpus_file(location) as file:
        stream: Any = gzip.GzipFile(fileobj=file) if location.lower().endswith(".gz") else file
        try:
            found = _unicode_encoding(stream.peek(4)[:4]) or encoding
            yield io.TextIOWrapper(stream, found or "utf-8", "strict" if found else not_utf8)
        except UnicodeError as error:
            raise DamagedFileError(f"{location} cannot be decoded ({error}); pass --encoding") from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise DamagedFileError(f"{location} is damaged: {error}") from None


def first_windows_1252_line(location: str) -> tuple[int, str] | None:
    """The first line that is not Unicode, by number, and that part of it as it is read."""
    with suppress(DamagedFileError), open_text(location, None, "surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if not line.isascii() and (odd := re.search("[\udc80-\udcff]", line)):
                shown = line[max(odd.start() - 40, 0) : odd.start() + 60].strip()
                return number, re.sub("[\udc80-\udcff]", _escape_as_windows_1252, shown)
    return None


def _escape_as_windows_1252(escape: re.Match[str]) -> str:
    return escape[0].encode(errors="surrogateescape").decode("cp1252", "replace")


def _unicode_encoding(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if head.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    return {0: "utf-16-be", 1: "utf-16-le"}.get(head.find(b"\0"))
