"""The pieces that a corpus is read in. Each yields Arrow tables, and none needs Ray."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from vlmtap.corpus import files
from vlmtap.corpus.archives import read_tar, read_zip
from vlmtap.corpus.captions import with_captions
from vlmtap.corpus.columns import KEY
from vlmtap.corpus.delimited import read_delimited
from vlmtap.corpus.json_rows import read_json
from vlmtap.corpus.layout import Layout, Origin
from vlmtap.corpus.schema import BLOCK_BYTES, BLOCK_ROWS, Blob, DamagedFileError, Entry, Located
from vlmtap.corpus.settings import CorpusSettings
from vlmtap.corpus.tables import read_parquet

_SUFFIXES = {
    "images": files.IMAGE_SUFFIXES,
    "videos": files.VIDEO_SUFFIXES,
    "tar": (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz"),
    "zip": (".zip",),
    "parquet": (".parquet", ".pq"),
    "json": (".json", ".jsonl", ".ndjson", ".json.gz", ".jsonl.gz", ".ndjson.gz"),
    "csv": (".csv", ".tsv", ".csv.gz", ".tsv.gz"),
    "txt": (".txt", ".txt.gz", ".token"),
}

LOOSE = ("images", "videos")
"""The kinds of which each file is a row."""

READERS: dict[str, Callable[[str, CorpusSettings], Iterator[Entry]]] = {
    "tar": read_tar,
    "zip": read_zip,
    "json": read_json,
    "csv": read_delimited,
    "txt": read_delimited,
}


def kind_of(name: str) -> str | None:
    return next((kind for kind, suffixes in _SUFFIXES.items() if name.lower().endswith(suffixes)), None)


@dataclass(frozen=True)
class FolderPart:
    """The images in one subfolder of a corpus. They are listed where they are read, not on the driver."""

    root: str
    prefix: str = ""
    recursive: bool = True
    pattern: str = ""
    """A regular expression for the paths, relative to `root`, that belong to the corpus."""
    named: frozenset[str] = frozenset()
    """Paths that belong to it besides."""
    kind: str = "images"
    """Or videos."""

    def names(self) -> Iterator[str]:
        return (name for name, _ in self._listing())

    def _listing(self) -> Iterator[tuple[str, int | None]]:
        listing = files.listing(f"{self.root}/{self.prefix}", self.recursive)
        matches = re.compile(self.pattern).match
        paths = ((self.prefix + name, size) for name, size in listing)
        return ((path, size) for path, size in paths if path in self.named or matches(path))

    def entries(self, settings: CorpusSettings) -> Iterator[Entry]:
        return (_image_entry(self.root, *item) for item in self._listing() if kind_of(item[0]) == self.kind)

    def tables(self, layout: Layout, ids_only: bool) -> Iterator[pa.Table]:
        images = self.entries(layout.settings)
        return _convert(
            images if ids_only else captioned_for(layout, images), layout, Origin("", ""), ids_only
        )


@dataclass(frozen=True)
class FilePart:
    """One manifest, archive, Parquet file or image."""

    kind: str
    origin: Origin

    def entries(self, settings: CorpusSettings) -> Iterator[Entry]:
        if self.kind in LOOSE:
            return iter(
                [_image_entry(self.origin.location.removesuffix(f"/{self.origin.name}"), self.origin.name)]
            )
        return READERS[self.kind](self.origin.location, settings)

    def tables(self, layout: Layout, ids_only: bool) -> Iterator[pa.Table]:
        try:
            if self.kind == "parquet":
                yield from read_parquet(self.origin, layout, ids_only)
            else:
                yield from _convert(
                    captioned_for(layout, self.entries(layout.settings)), layout, self.origin, ids_only
                )
        except DamagedFileError as error:  # what the file hides is reported as one failed row
            table = layout.failed_row(self.origin.name, str(error))
            yield table.select(["id"]) if ids_only else table


Part = FolderPart | FilePart


def captioned_for(layout: Layout, images: Iterator[Entry]) -> Iterator[Entry]:
    if not layout.captioned:
        return images
    return with_captions(images, layout.settings.encoding, needed=bool(layout.columns.texts))


def weight(entry: Entry) -> int:
    """Roughly the bytes that an entry holds."""
    return sum(map(_weight, entry.values.values()))


def _weight(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, Located):
        return len(value.blob.get("data", b""))
    if isinstance(value, dict):
        return sum(map(_weight, value.values()))
    return sum(map(_weight, value)) if isinstance(value, list) else 8


def _image_entry(root: str, name: str, size: int | None = None) -> Entry:
    blob: Blob = {"location": os.fsencode(f"{root}/{name}")}
    if size is not None:
        blob["file_size"] = size
    return Entry(0, {KEY: name, "video" if files.is_video(name) else "image": Located(blob)})


def _convert(entries: Iterator[Entry], layout: Layout, origin: Origin, ids_only: bool) -> Iterator[pa.Table]:
    convert = layout.ids if ids_only else layout.rows
    block: list[Entry] = []
    size = 0
    damage = None
    try:
        for entry in entries:
            block.append(entry)
            size += weight(entry)
            if len(block) == BLOCK_ROWS or size >= BLOCK_BYTES:
                yield convert(block, origin)
                block, size = [], 0
    except DamagedFileError as error:
        damage = error
    if block:
        yield convert(block, origin)
    if damage:
        raise damage
