"""Groups a tar's members into samples: `a.jpg` and its sidecars `a.txt` and `a.json` are the row `a`."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from tarfile import TarInfo
from typing import Any, NamedTuple

from vlmtap.corpus.columns.roles import KEY
from vlmtap.corpus.file_types import is_image, is_pdf_name, is_video, named_member
from vlmtap.corpus.readers.text import encoding_of
from vlmtap.corpus.schema import Blob, BlobValue, Entry
from vlmtap.corpus.settings import NO_COLUMN, CorpusSettings
from vlmtap.corpus.skipped import Skipped
from vlmtap.io.locations import is_hidden

_ARRAYS = (".npy", ".safetensors")
_SIDECARS = (".json", ".txt", ".text", ".cls", ".caption", ".prompt", ".question", ".answer")


class _Member(NamedTuple):
    name: str
    field: str
    """What follows the sample's key in the name, in lower case."""
    info: TarInfo
    data: bytes = b""
    """A sidecar's content."""


_Members = list[_Member]


class TarSamples:
    """Collects a tar's members. Those of a sample may lie apart, so all are added before any is yielded."""

    def __init__(self, settings: CorpusSettings, skipped: Skipped) -> None:
        self._encoding, self._skipped = settings.encoding, skipped
        video = None if settings.video_column in (NO_COLUMN, "video") else settings.video_column
        self._prefers_video = settings.video_column == "video"
        self._chosen = settings.image_column or tuple(filter(None, [settings.embeddings_column or video]))
        self._media_fields = {name.lower() for name in self._chosen}
        self._named_fields = {name.lower() for name in (*settings.named_columns, *settings.template_columns)}
        self._media: dict[str, _Members] = defaultdict(list)
        self._sidecars: dict[str, _Members] = defaultdict(list)

    def is_sidecar(self, info: TarInfo) -> bool:
        """Whether a member is text that becomes a column."""
        _, member = _keyed(info)
        is_text = member.name.lower().endswith(_SIDECARS) or member.field in self._named_fields
        return is_text and not info.isdir() and not self._is_media(member)

    def add(self, info: TarInfo, read: Callable[[TarInfo], bytes]) -> None:
        key, member = _keyed(info)
        if info.isdir() or is_hidden(member.name):
            return
        if self._is_media(member):
            self._media[key].append(member)
        elif self.is_sidecar(info) and info.isfile():
            self._sidecars[key].append(member._replace(data=read(info)))
        else:
            self._skipped.add_file(member.name)

    def entries(self, locate: Callable[[TarInfo], Blob], whole: bool) -> Iterator[Entry]:
        """Yield an entry for each sample. `whole` says whether every member of the archive was added."""
        if not self._chosen:
            self._drop_spare_pdfs()
        if not self._chosen and not self._prefers_video:
            self._drop_spare_videos()
        self._split_dotted_names()
        for number, (key, media, sidecars) in enumerate(self._samples(whole), 1):
            values: dict[str, Any] = {}
            error = None
            try:
                _check_unique(media + sidecars)
                for sidecar in sidecars:
                    values.update(self._parse(sidecar))
                chosen = self._choose(media)
                values.update(
                    {
                        name: BlobValue(named_member(locate(member.info), member.name))
                        for name, member in chosen.items()
                    }
                )
                self._skip([member for member in media if member not in chosen.values()])
            except ValueError as cause:
                error = str(cause)
            yield Entry(number, {**values, KEY: key}, error)

    def _is_media(self, member: _Member) -> bool:
        name = member.name.lower()
        return (
            is_image(name) or is_video(name) or name.endswith(_ARRAYS) or member.field in self._media_fields
        )

    def _skip(self, members: _Members) -> None:
        for member in members:
            self._skipped.add_file(member.name)

    def _drop_spare_pdfs(self) -> None:
        """Drop a PDF that accompanies an image or a video of the same name, or a tar of videos."""
        has_videos = any(is_video(member.name) for media in self._media.values() for member in media)
        for key, media in list(self._media.items()):
            pdfs = [member for member in media if is_pdf_name(member.name)]
            others = [member for member in media if not is_pdf_name(member.name)]
            if pdfs and (has_videos or any(is_image(member.name) for member in others)):
                self._skip(pdfs)
                self._media[key] = others
                if not others:
                    del self._media[key]

    def _drop_spare_videos(self) -> None:
        """In a tar that has images, keep a video only if its sample has sidecars and no other media."""
        if any(is_image(member.name) for media in self._media.values() for member in media):
            for key, media in list(self._media.items()):
                if others := [member for member in media if not is_video(member.name)]:
                    self._skip([member for member in media if is_video(member.name)])
                    self._media[key] = others
                elif key not in self._sidecars:
                    self._skip(self._media.pop(key))

    def _split_dotted_names(self) -> None:
        """Regroup names with dots, so that `1.5.jpg` and `1.5.txt` are the sample `1.5`.

        By WebDataset's own rule, a key ends at the first dot.
        """
        regrouped: dict[str, _Members] = defaultdict(list)
        for key, media in self._media.items():
            middles, sidecar_middles = (
                {member.field.rpartition(".")[0] for member in members}
                for members in (media, self._sidecars.get(key, []))
            )
            is_chosen = any(member.field in self._media_fields for member in media)
            if is_chosen or "" in middles | sidecar_middles or not middles & sidecar_middles:
                regrouped[key] += media
                continue
            stems = {}
            for member in media:
                middle, _, suffix = member.field.rpartition(".")
                stems[middle] = member.name.rpartition(".")[0]
                regrouped[stems[middle]].append(member._replace(field=suffix))
            for member in self._sidecars.pop(key):
                middle, _, suffix = member.field.rpartition(".")
                self._sidecars[stems.get(middle, f"{key}.{middle}")].append(member._replace(field=suffix))
        self._media = regrouped

    def _samples(self, whole: bool) -> Iterator[tuple[str, _Members, _Members]]:
        for key, media in self._media.items():
            sidecars = self._sidecars.get(key, [])
            images = dict.fromkeys(member.name for member in media if is_image(member.name))
            # Photos with dotted names go by their whole names, and so do PDFs, as they do in a folder.
            if (len(images) > 1 or any(map(is_pdf_name, images))) and not sidecars and not self._chosen:
                self._skip([member for member in media if member.name not in images])
                yield from (
                    (name, [member for member in media if member.name == name], []) for name in images
                )
            else:
                yield key, media, sidecars
        # A sample that lost its image must show as failed, but a lone README.txt is no sample.
        usual = {_fields(self._sidecars[key]) for key in self._media if key in self._sidecars}
        for key, sidecars in self._sidecars.items():
            if key in self._media:
                continue
            if whole and _fields(sidecars) in usual:
                yield key, [], sidecars
            else:
                self._skip(sidecars)

    def _choose(self, media: _Members) -> dict[str, _Member]:
        if self._chosen:
            wanted = {name: [one for one in media if one.field == name.lower()] for name in self._chosen}
        else:
            wanted = {"image": [member for member in media if is_image(member.name)]}
            videos = [member for member in media if is_video(member.name)]
            if videos and (self._prefers_video or not wanted["image"]):
                wanted = {"video": videos}
        if not media:
            raise ValueError("the sample has no image")
        if max(map(len, wanted.values())) != 1:
            raise ValueError(
                "the sample has no single image; its name ends at the first dot, so choose among "
                f"{', '.join(member.field for member in media)} with --image-column or --embeddings-column, "
                "or rename the files without dots"
            )
        return {name: members[0] for name, members in wanted.items() if members}

    def _parse(self, sidecar: _Member) -> dict[str, Any]:
        field = sidecar.field
        try:
            text = sidecar.data.decode(encoding_of(sidecar.data, self._encoding)).strip()
            value = json.loads(text) if field.endswith("json") else text
        except UnicodeError as error:
            raise ValueError(f"the sample's .{field} cannot be decoded ({error}); pass --encoding") from None
        except ValueError as error:
            raise ValueError(f"the sample's .{field} cannot be parsed: {error}") from None
        if field == "cls" and text.isdecimal():
            value = int(text)
        return value if field == "json" and isinstance(value, dict) else {field: value}


def _keyed(info: TarInfo) -> tuple[str, _Member]:
    name = info.name.removeprefix("./")
    folder, slash, base = name.rpartition("/")
    stem, _, field = base.partition(".")
    return folder + slash + stem, _Member(name, field.lower(), info)


def _fields(members: _Members) -> frozenset[str]:
    return frozenset(member.field for member in members)


def _check_unique(members: _Members) -> None:
    for name, count in Counter(member.name for member in members).items():
        if count > 1:
            raise ValueError(f"the sample is repeated: the archive holds {name} {count} times")
