"""Reads a text file in chunks. It is UTF-8, unless a byte-order mark or `--encoding` says otherwise."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

from vlmtap.corpus.file_types import open_corpus_file
from vlmtap.corpus.schema import DamagedFileError
from vlmtap.errors import UsageError

CHUNK_CHARACTERS = 2 << 20

# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}


class FileSpan(NamedTuple):
    """A range of a file's bytes that starts at a row. The default is the whole file."""

    start: int = 0
    end: int | None = None
    first_line: int = 1


WHOLE_FILE = FileSpan()


class TextChunk(NamedTuple):
    """Some of a file's text, with every line ending as a line feed."""

    first_line: int
    next_line: int
    text: str
    utf8: bytes


def encoding_of(start: bytes, given: str | None) -> str:
    """The encoding of a file that starts with these bytes."""
    return next((name for name, marks in _MARKS.items() if start.startswith(marks)), given or "utf-8")


def read_chunks(
    location: str, encoding: str | None, span: FileSpan = WHOLE_FILE, whole_lines: bool = True
) -> Iterator[TextChunk]:
    """Yield a file's text in chunks. The file may be gzipped."""
    with open_corpus_file(location) as file:
        stream: Any = gzip.GzipFile(fileobj=file) if location.lower().endswith(".gz") else file
        line = span.first_line
        try:
            encoding = encoding_of(stream.peek(4), encoding).removesuffix("-sig" if span.start else "")
            if span != WHOLE_FILE:
                stream = io.BufferedReader(_Range(file, span))
            # A byte that does not decode is kept as a surrogate, so that the refusal can name its line.
            reader = io.TextIOWrapper(stream, encoding, "surrogateescape")
            while text := reader.read(CHUNK_CHARACTERS):
                if whole_lines:
                    text = (text + reader.readline()).removesuffix("\n") + "\n"
                if line == 1 and "\0" in text[:4]:
                    raise _not_encoded(location, line, encoding, "utf-16-le")
                yield (chunk := TextChunk(line, line + text.count("\n"), text, text.encode()))
                line = chunk.next_line
        except UnicodeEncodeError as error:
            line += error.object.count("\n", 0, error.start)
            raise _not_encoded(location, line, encoding, "cp1252, cp1251 or gbk") from None
        except UnicodeError as error:
            raise UsageError(f"{location} is not {encoding} ({error}); check --encoding") from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise DamagedFileError(f"{location} is damaged: {error}") from None


def lines_of(chunks: Iterable[TextChunk]) -> Iterator[str]:
    for chunk in chunks:
        yield from io.StringIO(chunk.text, newline="\n")


def _not_encoded(location: str, line: int, encoding: str | None, examples: str) -> UsageError:
    return UsageError(
        f"line {line} of {location} is not {str(encoding).removesuffix('-sig').upper()}; "
        f"save the file as UTF-8, or name its encoding with --encoding, such as {examples}"
    )


class _Range(io.RawIOBase):
    """A file that ends where the span does."""

    def __init__(self, file: IO[bytes], span: FileSpan) -> None:
        self._file, self._end = file, span.end
        file.seek(span.start)

    def readinto(self, buffer: Any) -> int:
        left = None if self._end is None else self._end - self._file.tell()
        return self._file.readinto(memoryview(buffer)[:left])  # type: ignore[attr-defined]

    def readable(self) -> bool:
        return True
