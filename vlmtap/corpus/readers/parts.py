"""The parts into which a corpus is split for reading. Each yields Arrow tables, without Ray."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from vlmtap.corpus.columns.roles import KEY
from vlmtap.corpus.file_types import LOOSE, is_video, kind_of
from vlmtap.corpus.readers.arrow import convert_text, read_parquet
from vlmtap.corpus.readers.captions import with_captions
from vlmtap.corpus.readers.delimited import read_delimited
from vlmtap.corpus.readers.json_rows import read_json
from vlmtap.corpus.readers.spans import Map, find_spans
from vlmtap.corpus.readers.tar import read_tar
from vlmtap.corpus.readers.text import WHOLE_FILE, FileSpan
from vlmtap.corpus.readers.zips import open_zipped_files, read_zip
from vlmtap.corpus.rows.layout import CorpusLayout, Origin
from vlmtap.corpus.rows.pages import split_pages
from vlmtap.corpus.schema import (
    BLOCK_BYTES,
    BLOCK_ROWS,
    Blob,
    BlobValue,
    DamagedFileError,
    Entry,
    ParsedLines,
)
from vlmtap.corpus.settings import CorpusSettings
from vlmtap.corpus.skipped import Skipped
from vlmtap.errors import UsageError
from vlmtap.io import locations

_LINE_READERS = {"json": read_json, "csv": read_delimited, "txt": read_delimited}
"""The kinds of file that can be cut into spans of lines, each with its reader."""


@dataclass(frozen=True)
class FolderPart:
    """The files in one subfolder of a corpus. The task that reads them lists them, not the driver."""

    root: str
    prefix: str = ""
    recursive: bool = True
    pattern: str = ""
    """A regular expression for the paths, relative to `root`, that belong to the corpus."""
    named: frozenset[str] = frozenset()
    """Further paths that belong to the corpus, whether or not they match `pattern`."""
    kind: str = "images"
    """Either "images" or "videos"."""

    def names(self) -> Iterator[str]:
        return (name for name, _ in self._listing())

    def first_entries(self, settings: CorpusSettings) -> Iterator[Entry]:
        return self._entries(Skipped())

    def tables(self, layout: CorpusLayout, ids_only: bool, skipped: Skipped) -> Iterator[pa.Table]:
        images = self._entries(skipped)
        entries, origin = captioned_for(layout, images), Origin("", "")
        if ids_only and not layout.splits_pages:
            yield from _convert(images, layout, origin, ids_only)
        else:
            for rows in _convert(entries, layout, origin, ids_only=False):
                yield from split_pages(rows, layout, origin, skipped, ids_only)
        if layout.captioned:
            del skipped.files[".txt"]

    def _listing(self) -> locations.Listing:
        folder = f"{self.root}/{self.prefix}"
        matches = re.compile(self.pattern).match
        for name, info in locations.walk(folder) if self.recursive else sorted(locations.children(folder)):
            path = self.prefix + name
            if not name.endswith("/") and (path in self.named or matches(path)):
                yield path, info

    def _entries(self, skipped: Skipped) -> Iterator[Entry]:
        for name, info in self._listing():
            if kind_of(name) == self.kind:
                yield _file_entry(name, f"{self.root}/{name}", info)
            else:
                skipped.add_file(name)


@dataclass(frozen=True)
class FilePart:
    """One file of a corpus: an archive, a Parquet file, an image, or a manifest or a span of one."""

    kind: str
    origin: Origin
    span: FileSpan = WHOLE_FILE
    archives: tuple[str, ...] = ()
    """The zip archives that hold a manifest's images."""

    def first_entries(self, settings: CorpusSettings) -> Iterator[Entry]:
        """Yield entries for a sample of the corpus. Of a tar, only the start is read."""
        for item in self._read(settings, Skipped(), sample=True):
            yield from item.entries() if isinstance(item, ParsedLines) else [item]

    def split(self, settings: CorpusSettings, run: Map) -> list["FilePart"]:
        """Split a large manifest into parts that can be read in parallel, and give the same rows."""
        if self.kind not in _LINE_READERS:
            return [self]
        try:
            spans = find_spans(self.origin.location, self.kind == "json", settings, run)
        except UsageError:  # Reading the whole file meets the same fault, and names the right line.
            return [self]
        return [replace(self, span=span) for span in spans]

    def tables(self, layout: CorpusLayout, ids_only: bool, skipped: Skipped) -> Iterator[pa.Table]:
        if ids_only and not layout.splits_pages:
            yield from self._rows(layout, ids_only, skipped)
            return
        for rows in self._rows(layout, False, skipped):
            yield from split_pages(rows, layout, self.origin, skipped, ids_only)

    def _rows(self, layout: CorpusLayout, ids_only: bool, skipped: Skipped) -> Iterator[pa.Table]:
        try:
            if self.kind == "parquet":
                tables = read_parquet(self.origin, layout, ids_only)
            else:
                items = captioned_for(layout, self._read(layout.settings, skipped))
                tables = _convert(items, layout, self.origin, ids_only)
            with open_zipped_files(() if ids_only else self.archives) as zipped:
                yield from map(zipped.refer_to, tables) if self.archives and not ids_only else tables
        except DamagedFileError as error:  # The unreadable rest is reported as one failed row.
            table = layout.failed_row(self.origin.name, str(error))
            yield table.select(["id"]) if ids_only else table

    def _read(
        self, settings: CorpusSettings, skipped: Skipped, sample: bool = False
    ) -> Iterator[Entry | ParsedLines]:
        location = self.origin.location
        if self.kind in LOOSE:
            return iter([_file_entry(self.origin.name, location)])
        if self.kind == "tar":
            return read_tar(location, settings, skipped, sample)
        if self.kind == "zip":
            return read_zip(location, skipped)
        return _LINE_READERS[self.kind](location, settings, skipped, self.span)


CorpusPart = FolderPart | FilePart


def captioned_for(layout: CorpusLayout, images: Iterator[Any]) -> Iterator[Any]:
    if not layout.captioned:
        return images
    return with_captions(images, layout.settings.encoding, needed=bool(layout.columns.texts))


def weight(value: Any) -> int:
    """Estimate the size in bytes of a value, or of an entry's values."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(weight, value.values()))
    if isinstance(value, BlobValue):
        return len(value.blob.get("data", b""))
    return sum(map(weight, value)) if isinstance(value, list) else 8


def _file_entry(name: str, location: str, info: locations.FileInfo | None = None) -> Entry:
    blob: Blob = {"location": os.fsencode(location)}
    if info:
        blob["file_size"] = info.size
    if info and info.version:
        blob["version"] = info.version
    return Entry(0, {KEY: name, "video" if is_video(name) else "image": BlobValue(blob)})


def _convert(
    items: Iterable[Entry | ParsedLines], layout: CorpusLayout, origin: Origin, ids_only: bool
) -> Iterator[pa.Table]:
    convert = layout.ids if ids_only else layout.rows
    for block in _blocks(items):
        if isinstance(block, list):
            yield convert(block, origin)
        elif _hides_integers(block.table, layout):
            yield convert(list(block.entries()), origin)
        else:
            numbers = range(block.first_line, block.first_line + len(block.table))
            yield convert_text(block.table, numbers, layout, origin, ids_only)


def _hides_integers(table: pa.Table, layout: CorpusLayout) -> bool:
    """Whether pyarrow may have read 1 as 1.0, as it does in a column that also has fractions.

    That matters unless the column is only stored, and as floats.
    """
    floats = {field.name for field in layout.meta_type or () if field.type == pa.float64()}
    floats -= set(layout.columns.read)
    return any(field.type == pa.float64() and field.name not in floats for field in table.schema)


def _blocks(items: Iterable[Entry | ParsedLines]) -> Iterator[list[Entry] | ParsedLines]:
    """Group single entries into lists. On a damaged file, yield the earlier entries and then raise."""
    block: list[Entry] = []
    size, damage = 0, None
    try:
        for item in items:
            if block and (isinstance(item, ParsedLines) or len(block) == BLOCK_ROWS or size >= BLOCK_BYTES):
                yield block
                block, size = [], 0
            if isinstance(item, ParsedLines):
                yield item
            else:
                block.append(item)
                size += weight(item.values)
    except DamagedFileError as error:
        damage = error
    if block:
        yield block
    if damage:
        raise damage
