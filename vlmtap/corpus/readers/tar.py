"""Reads WebDataset tars. An image is referred to by its offset, unless the tar is compressed."""

import lzma
import os
import tarfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from gzip import BadGzipFile
from typing import Any

from vlmtap.corpus.file_types import open_corpus_file
from vlmtap.corpus.readers.remote_tar import open_without_images
from vlmtap.corpus.readers.webdataset import TarSamples
from vlmtap.corpus.schema import Blob, DamagedFileError, Entry
from vlmtap.corpus.settings import CorpusSettings
from vlmtap.corpus.skipped import Skipped
from vlmtap.io import locations

_DAMAGE = (tarfile.TarError, BadGzipFile, lzma.LZMAError, zlib.error, EOFError)
_SAMPLE_MEMBERS = 10_000
_SAMPLE_BYTES = 32 << 20
_MOST_PADDING = 1 << 20


def read_tar(
    location: str, settings: CorpusSettings, skipped: Skipped, sample: bool = False
) -> Iterator[Entry]:
    """Yield an entry for each WebDataset sample. With `sample`, read only the start of the tar."""
    samples = TarSamples(settings, skipped)
    with _open(location, sample, samples.is_sidecar) as file:
        try:
            with tarfile.open(fileobj=file) as tar:
                is_plain = tar.fileobj is file
                skipping_is_slow = locations.is_remote(location) or not is_plain
                whole, damage = False, None
                try:
                    for count, member in enumerate(_members(tar)):
                        is_far = count == _SAMPLE_MEMBERS or (
                            skipping_is_slow and member.offset > _SAMPLE_BYTES
                        )
                        if sample and is_far:
                            break
                        samples.add(member, partial(_read, tar))
                    else:
                        whole = True
                except _DAMAGE as error:
                    damage = error
                yield from samples.entries(partial(_blob, tar, location if is_plain else None), whole)
                if damage:
                    raise damage
        except _DAMAGE as error:
            reason = str(error).splitlines()[0].rstrip(":")
            raise DamagedFileError(f"{location} is cut short or not a tar archive: {reason}") from None


def _open(location: str, sample: bool, is_read: Callable[[tarfile.TarInfo], bool]) -> Any:
    is_plain_and_remote = locations.is_remote(location) and location.lower().endswith(".tar")
    info = locations.stat(location) if is_plain_and_remote else None
    if info is None or info.size < tarfile.BLOCKSIZE:
        return open_corpus_file(location)
    return open_without_images(location, min(info.size, _SAMPLE_BYTES) if sample else info.size, is_read)


def _members(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Yield every member, even of tars that were joined with `cat`.

    `tarfile` stops silently at a zero block or a damaged header, and with `ignore_zeros` it silently skips
    both. This function therefore inspects what follows each stop.
    """
    stream: Any = tar.fileobj
    while True:
        yield from iter(tar.next, None)
        stream.seek(tar.offset)
        zeros = 0
        while (block := stream.read(tarfile.BLOCKSIZE)) and not block.strip(b"\0"):
            if (zeros := zeros + len(block)) > _MOST_PADDING:
                raise tarfile.ReadError(
                    f"it holds only zeros at byte {tar.offset:,}, where a header should be"
                )
        if not zeros:
            raise tarfile.ReadError(
                f"the header at byte {tar.offset:,} is damaged" if block else "its end marker is missing"
            )
        if not block:
            return
        tar.offset += zeros


def _blob(tar: tarfile.TarFile, location: str | None, member: tarfile.TarInfo) -> Blob:
    if location and member.isfile() and not member.issparse():
        size = member.size
        return {
            "location": os.fsencode(location),
            "offset": member.offset_data,
            "size": size,
            "file_size": size,
        }
    try:
        return {"data": _read(tar, member)}
    except (KeyError, *_DAMAGE) as error:  # KeyError: a link to a member that is missing
        raise ValueError(f"{member.name} cannot be read: {error}") from None


def _read(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    file = tar.extractfile(member)
    return file.read() if file else b""
