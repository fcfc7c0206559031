"""Finds a manifest of questions beside a corpus's images, so that it is not ignored by mistake."""

import re
from contextlib import suppress
from itertools import islice

from vlmtap.corpus.columns.roles import plain_name
from vlmtap.corpus.columns.value_kinds import first_item
from vlmtap.corpus.detect.locate import CorpusFiles
from vlmtap.corpus.file_types import MANIFEST_KINDS, kind_of
from vlmtap.corpus.readers.csv_cells import holds_media
from vlmtap.corpus.readers.parts import FilePart
from vlmtap.corpus.readers.zips import manifest_heads
from vlmtap.corpus.rows.layout import Origin
from vlmtap.corpus.settings import CorpusSettings
from vlmtap.errors import UsageError
from vlmtap.io import locations

_QUESTIONS = ("prompt", "question", "instruction", "messages", "conversations", "conversation")
_MANIFESTS_TRIED = 4
_ROWS_TRIED = 32
_HUGE_BYTES = 32 << 20
_ADVICE = "or give --prompt to ask every image the same"


def manifest_to_read_instead(path: str, found: CorpusFiles) -> str | None:
    """Return the manifest to read in place of a folder of zips, if exactly one has questions for them.

    Any other manifest of questions beside the images raises a UsageError.
    """
    first = found.parts[0]
    manifests = [name for name in found.others if kind_of(name) in MANIFEST_KINDS][:_MANIFESTS_TRIED]
    asking = [name for name in manifests if _has_questions(f"{found.root}/{name}")]
    if first.kind == "zip" and len(asking) == 1:
        return f"{found.root}/{asking[0]}"
    if asking:
        raise UsageError(
            f"{asking[0]} has questions for the images in {path}; give it as the corpus, "
            f"name the other files with a glob, {_ADVICE}"
        )
    if isinstance(first, FilePart) and first.kind == "zip" and (name := _zipped_questions(first.origin)):
        raise UsageError(
            f"{name} in {first.origin.location} has questions for its images; "
            f"unzip it beside the archive and give it as the corpus, {_ADVICE}"
        )
    return None


def _has_questions(location: str) -> bool:
    with suppress(UsageError):  # A file that cannot be read is reported as skipped.
        if _is_huge_object(location):
            return False
        part = FilePart(str(kind_of(location)), Origin("", location))
        # Only the columns' names matter here, and Latin-1 decodes any bytes.
        for entry in islice(part.first_entries(CorpusSettings(encoding="latin-1")), _ROWS_TRIED):
            cells = map(first_item, entry.values.values())
            has_image = any(isinstance(cell, str) and holds_media(cell) for cell in cells)
            if has_image and any(plain_name(name) in _QUESTIONS for name in entry.values):
                return True
    return False


def _is_huge_object(location: str) -> bool:
    """Whether the file is one large JSON object, as COCO's annotations are, which must be parsed whole."""
    info = locations.stat(location) if location.lower().endswith(".json") else None
    return bool(info and info.size > _HUGE_BYTES and locations.read_range(location, 0, 1) == b"{")


def _zipped_questions(archive: Origin) -> str | None:
    names = "|".join(_QUESTIONS)
    as_key_or_header = re.compile(rf'"({names})"\s*:|\A[^\n{{]*\b({names})\b'.encode(), re.I)
    with suppress(UsageError):  # Reading the archive reports its damage.
        heads = islice(manifest_heads(archive.location), _MANIFESTS_TRIED)
        return next((name for name, head in heads if as_key_or_header.search(head)), None)
    return None
