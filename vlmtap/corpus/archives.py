"""WebDataset tars and zip archives. An image is referred to by its offset wherever it has one."""

import json
import lzma
import os
import struct
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from gzip import BadGzipFile
from typing import Any

from vlmtap.corpus import s3
from vlmtap.corpus.columns import KEY
from vlmtap.corpus.files import is_hidden, is_image, is_s3, is_video, open_corpus_file, read_range
from vlmtap.corpus.remote_tar import open_without_images
from vlmtap.corpus.schema import Blob, DamagedFileError, Entry, Located
from vlmtap.corpus.settings import NO_COLUMN, CorpusSettings
from vlmtap.errors import UsageError

_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, BadGzipFile, lzma.LZMAError, zlib.error, EOFError)
_ARRAYS = (".npy", ".safetensors")
_SIDECARS = (".json", ".txt", ".text", ".cls", ".caption", ".prompt", ".question", ".answer")
_SAMPLE_MEMBERS = 10_000
_SAMPLE_BYTES = 32 << 20


def read_tar(location: str, settings: CorpusSettings, sample: bool = False) -> Iterator[Entry]:
    """One entry for each sample. With `sample`, only for those that start near the top."""
    with _open_tar(location, sample) as file:
        try:
            with tarfile.open(fileobj=file) as tar:
                seekable = tar.fileobj is file
                byte_limit = _SAMPLE_BYTES if is_s3(location) or not seekable else None
                index = _TarIndex(tar, location if seekable else None, settings)
                damage = None
                try:
                    index.scan(_SAMPLE_MEMBERS if sample else None, byte_limit if sample else None)
                except _DAMAGE as error:
                    damage = error
                yield from index.entries()
                if damage:
                    raise damage
        except _DAMAGE as error:
            reason = str(error).splitlines()[0].rstrip(":")
            raise DamagedFileError(f"{location} is cut short or not a tar archive: {reason}") from None


def _open_tar(location: str, sample: bool) -> Any:
    size = s3.size_of(location) if is_s3(location) and location.lower().endswith(".tar") else None
    if size is None or size < tarfile.BLOCKSIZE:
        return open_corpus_file(location)
    return open_without_images(location, min(size, _SAMPLE_BYTES) if sample else size, _is_sidecar)


def _is_sidecar(member: tarfile.TarInfo) -> bool:
    return member.isfile() and member.name.lower().endswith(_SIDECARS)


class _TarIndex:
    """A tar's members by sample. They may lie apart, so a sample is known only at the archive's end."""

    def __init__(self, tar: tarfile.TarFile, location: str | None, settings: CorpusSettings) -> None:
        self._tar, self._location = tar, location
        video = None if settings.video_column in (NO_COLUMN, "video") else settings.video_column
        self._prefers_video = settings.video_column == "video"
        self._chosen = settings.image_column or tuple(filter(None, [settings.embeddings_column or video]))
        self._media: dict[str, list[tuple[str, tarfile.TarInfo]]] = defaultdict(list)
        self._sidecars: dict[str, dict[str, bytes]] = defaultdict(dict)
        self._whole = False

    def scan(self, member_limit: int | None, byte_limit: int | None) -> None:
        for count, member in enumerate(self._tar):
            if count == member_limit or (byte_limit and member.offset > byte_limit):
                return
            name = member.name.removeprefix("./")
            if member.isdir() or is_hidden(name):
                continue
            folder, slash, base = name.rpartition("/")
            stem, _, field = base.partition(".")
            key, field = folder + slash + stem, field.lower()
            if is_image(name) or is_video(name) or name.lower().endswith(_ARRAYS):
                self._media[key].append((field, member))
            elif _is_sidecar(member):
                self._sidecars[key][field] = self._read(member)
        # tarfile takes a damaged or missing header for the end of the archive.
        stream: Any = self._tar.fileobj
        stream.seek(self._tar.offset)
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("its end marker is missing")
        self._whole = True

    def entries(self) -> Iterator[Entry]:
        if not self._chosen and not self._prefers_video:
            self._drop_spare_videos()
        self._part_dotted_names()
        for number, (key, media, sidecars) in enumerate(self._samples(), 1):
            values: dict[str, Any] = {}
            error = None
            try:
                for field, data in sidecars.items():
                    values.update(_parse_sidecar(field, data))
                values.update(self._choose(media))
            except ValueError as cause:
                error = str(cause)
            yield Entry(number, {**values, KEY: key}, error)

    def _drop_spare_videos(self) -> None:
        """Among images, a video counts only as the one file of a sample that has sidecars."""
        if any(is_image(member.name) for media in self._media.values() for _, member in media):
            for key, media in list(self._media.items()):
                if others := [item for item in media if not is_video(item[1].name)]:
                    self._media[key] = others
                elif key not in self._sidecars:
                    del self._media[key]

    def _part_dotted_names(self) -> None:
        """WebDataset ends a name at its first dot, but `1.5.jpg` and `1.5.txt` are the sample `1.5`."""
        chosen = {name.lower() for name in self._chosen}
        whole_names: dict[str, list[tuple[str, tarfile.TarInfo]]] = defaultdict(list)
        for key, media in self._media.items():
            sidecars = self._sidecars.get(key, {})
            middles = {field.rpartition(".")[0] for field, _ in media}
            sidecar_middles = {field.rpartition(".")[0] for field in sidecars}
            if (
                "" in middles | sidecar_middles
                or not middles & sidecar_middles
                or chosen & dict(media).keys()
            ):
                whole_names[key] += media
                continue
            stems = {}
            for field, member in media:
                middle, _, suffix = field.rpartition(".")
                stems[middle] = member.name.removeprefix("./").rpartition(".")[0]
                whole_names[stems[middle]].append((suffix, member))
            for field, data in self._sidecars.pop(key).items():
                middle, _, suffix = field.rpartition(".")
                self._sidecars[stems.get(middle, f"{key}.{middle}")][suffix] = data
        self._media = whole_names

    def _samples(self) -> Iterator[tuple[str, list[tuple[str, tarfile.TarInfo]], dict[str, bytes]]]:
        for key, media in self._media.items():
            sidecars = self._sidecars.get(key, {})
            images = [item for item in media if is_image(item[1].name)]
            if len(images) > 1 and not sidecars and not self._chosen:  # plain photos with dots in their names
                yield from ((item[1].name.removeprefix("./"), [item], {}) for item in images)
            else:
                yield key, media, sidecars
        # A sample that lost its image must show as failed. A lone README.txt is no sample.
        usual = {frozenset(self._sidecars[key]) for key in self._media if key in self._sidecars}
        for key, sidecars in self._sidecars.items():
            if self._whole and key not in self._media and frozenset(sidecars) in usual:
                yield key, [], sidecars

    def _choose(self, media: list[tuple[str, tarfile.TarInfo]]) -> dict[str, Located]:
        if self._chosen:
            wanted = {
                name: [member for field, member in media if field == name.lower()] for name in self._chosen
            }
        else:
            wanted = {"image": [member for _, member in media if is_image(member.name)]}
            videos = [member for _, member in media if is_video(member.name)]
            if videos and (self._prefers_video or not wanted["image"]):
                wanted = {"video": videos}
        if max(map(len, wanted.values())) != 1:
            fields = ", ".join(field for field, _ in media)
            advice = (
                f"its name ends at the first dot, so choose among {fields} with --image-column "
                "or --embeddings-column, or rename the files without dots"
            )
            raise ValueError(
                f"the sample has no single image; {advice}" if media else "the sample has no image"
            )
        return {name: Located(self._blob(members[0])) for name, members in wanted.items() if members}

    def _blob(self, member: tarfile.TarInfo) -> Blob:
        if self._location and member.isfile() and not member.issparse():
            return {
                "location": os.fsencode(self._location),
                "offset": member.offset_data,
                "size": member.size,
                "file_size": member.size,
            }
        try:
            return {"data": self._read(member)}
        except (KeyError, *_DAMAGE) as error:
            raise ValueError(f"{member.name} cannot be read: {error}") from None

    def _read(self, member: tarfile.TarInfo) -> bytes:
        file = self._tar.extractfile(member)
        return file.read() if file else b""


def _parse_sidecar(field: str, data: bytes) -> dict[str, Any]:
    try:
        text = data.decode("utf-8-sig").strip()
        value = json.loads(text) if field.endswith("json") else text
    except ValueError as error:
        raise ValueError(f"the sample's .{field} cannot be parsed: {error}") from None
    if field == "cls" and text.isdecimal():
        value = int(text)
    return value if field == "json" and isinstance(value, dict) else {field: value}


def read_zip(location: str, settings: CorpusSettings) -> Iterator[Entry]:
    """One entry for each image, as in a folder."""
    with open_corpus_file(location) as file:
        try:
            archive = zipfile.ZipFile(file)
        except _DAMAGE as error:
            raise DamagedFileError(f"{location} is cut short or not a zip archive: {error}") from None
        members = [(_zip_name(member), member) for member in archive.infolist()]
        images = [(name, member) for name, member in members if is_image(name) and not is_hidden(name)]
        for number, (name, member) in enumerate(images, 1):
            try:
                yield Entry(number, {KEY: name, "image": Located(_zip_blob(archive, member, location))})
            except (RuntimeError, *_DAMAGE) as error:  # RuntimeError: a password, or an unknown method
                yield Entry(number, {KEY: name}, f"{name} cannot be unzipped: {error}")


def _zip_name(member: zipfile.ZipInfo) -> str:
    name = member.filename.replace("\\", "/")
    if member.flag_bits & 0x800:
        return name
    try:  # macOS writes UTF-8 without the flag that says so
        return name.encode("cp437").decode()
    except UnicodeError:
        return name


def _zip_blob(archive: zipfile.ZipFile, member: zipfile.ZipInfo, location: str) -> Blob:
    encrypted = member.flag_bits & 1
    if encrypted or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return {"data": archive.read(member.filename)}
    return {
        "location": os.fsencode(location),
        "offset": member.header_offset,
        "size": member.compress_size,
        "file_size": member.file_size,
        "zip_crc": member.CRC,
    }


def read_zip_member(location: str, offset: int, size: int, crc: int, limit: int) -> bytes:
    """Up to `limit` bytes of a member. `zipfile` would first read the whole directory, for each image."""
    try:
        method, name_size, extra_size = struct.unpack("<8xH16xHH", read_range(location, offset, 30))
        data = read_range(location, offset + 30 + name_size + extra_size, min(size, limit))
        if method == zipfile.ZIP_DEFLATED:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, limit)
    except (struct.error, zlib.error) as error:
        raise UsageError(f"a member of {location} is damaged: {error}") from None
    if len(data) < limit and zlib.crc32(data) != crc:
        raise UsageError(f"a member of {location} is damaged: its checksum is wrong")
    return data
