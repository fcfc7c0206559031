"""Reads zip archives, either as a corpus of images or as the location of a manifest's images."""

import lzma
import os
import posixpath
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import pyarrow as pa

from vlmtap.corpus.columns.roles import KEY
from vlmtap.corpus.file_types import MANIFEST_KINDS, is_image, kind_of, named_member, open_corpus_file
from vlmtap.corpus.schema import Blob, BlobValue, DamagedFileError, Entry, unicode_text
from vlmtap.corpus.skipped import Skipped
from vlmtap.io.locations import is_hidden

# RuntimeError means a password or an unknown method.
_DAMAGE = (zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError, RuntimeError)
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
_HEAD_BYTES = 4096


class _Member(NamedTuple):
    location: str
    archive: zipfile.ZipFile
    info: zipfile.ZipInfo

    @property
    def name(self) -> str:
        name = self.info.filename.replace("\\", "/")
        if self.info.flag_bits & _UTF8_NAME:
            return name
        try:  # macOS writes UTF-8 without the flag that says so.
            return name.encode("cp437").decode()
        except UnicodeError:
            return name

    def blob(self) -> Blob:
        return named_member(self._content(), self.name)

    def _content(self) -> Blob:
        """Return a reference to the member by offset, or its data if only `zipfile` can unpack it."""
        info = self.info
        if info.flag_bits & _ENCRYPTED or info.compress_type not in (
            zipfile.ZIP_STORED,
            zipfile.ZIP_DEFLATED,
        ):
            try:
                return {"data": self.archive.read(info)}
            except _DAMAGE as error:
                raise ValueError(f"{self.name} cannot be unzipped: {error}") from None
        return {
            "location": os.fsencode(self.location),
            "offset": info.header_offset,
            "size": info.compress_size,
            "file_size": info.file_size,
            "zip_crc": info.CRC,
        }


def read_zip(location: str, skipped: Skipped) -> Iterator[Entry]:
    """One entry for each image, as in a folder."""
    with _open_members(location) as members:
        for member in members:
            if not is_image(member.name):
                skipped.add_file(member.name)
        for number, member in enumerate((member for member in members if is_image(member.name)), 1):
            try:
                yield Entry(number, {KEY: member.name, "image": BlobValue(member.blob())})
            except ValueError as error:
                yield Entry(number, {KEY: member.name}, str(error))


def manifest_heads(location: str) -> Iterator[tuple[str, bytes]]:
    """Yield the name and first bytes of each manifest in an archive, except the sidecars of images."""
    with _open_members(location) as members:
        stems = {posixpath.splitext(member.name)[0] for member in members if is_image(member.name)}
        for member in members:
            if kind_of(member.name) in MANIFEST_KINDS and posixpath.splitext(member.name)[0] not in stems:
                with suppress(*_DAMAGE), member.archive.open(member.info) as file:
                    yield member.name, file.read(_HEAD_BYTES)


class ZippedFiles:
    """The members of some archives, by the paths that they would have if the archives were unpacked."""

    def __init__(self, members: Sequence[_Member]) -> None:
        self._members: dict[str, list[_Member]] = defaultdict(list)
        for member in members:
            # A manifest calls a member of images.zip `a.png`, `images/a.png` or `images.zip/a.png`.
            for folder in (posixpath.dirname(member.location), member.location[:-4], member.location):
                self._members[posixpath.normpath(f"{folder}/{member.name}")].append(member)

    def __contains__(self, location: str) -> bool:
        return posixpath.normpath(location) in self._members

    def refer_to(self, rows: pa.Table) -> pa.Table:
        """Return the rows with each path that lies in an archive replaced by a reference to its member."""
        cells, errors = rows["images"].to_pylist(), rows["error"].to_pylist()
        for row, blobs in enumerate(cells):
            try:
                cells[row] = blobs and [self._in_archive(blob) for blob in blobs]
            except ValueError as error:
                cells[row], errors[row] = None, unicode_text(str(error))
        for name, values in {"images": cells, "error": errors}.items():
            place = rows.schema.get_field_index(name)
            rows = rows.set_column(place, name, pa.array(values, rows[name].type))
        return rows

    def _in_archive(self, blob: dict[str, Any]) -> dict[str, Any]:
        members = self._members.get(posixpath.normpath(os.fsdecode(blob["location"] or b"")), [])
        if len(members) > 1:
            archives = " and ".join(member.location for member in members[:2])
            raise ValueError(f"{members[0].name} is in both {archives}; name one with --image-root")
        return {**blob, "location": None, **members[0].blob()} if members else blob


@contextmanager
def open_zipped_files(archives: Sequence[str]) -> Iterator[ZippedFiles]:
    with ExitStack() as stack:
        yield ZippedFiles(
            [member for path in archives for member in stack.enter_context(_open_members(path))]
        )


@contextmanager
def _open_members(location: str) -> Iterator[list[_Member]]:
    with open_corpus_file(location) as file:
        try:
            archive = zipfile.ZipFile(file)
        except _DAMAGE as error:
            raise DamagedFileError(f"{location} is cut short or not a zip archive: {error}") from None
        members = (_Member(location, archive, info) for info in archive.infolist())
        yield [member for member in members if not member.name.endswith("/") and not is_hidden(member.name)]
