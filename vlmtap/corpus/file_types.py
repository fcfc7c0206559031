"""Detects a file's type from its name, and opens manifests, archives and tables."""

import os
import re
from typing import IO, Any

from vlmtap.corpus.schema import Blob, DamagedFileError
from vlmtap.io.documents import split_page
from vlmtap.io.locations import is_url, open_file

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".tif", ".tiff", ".bmp"),
    *(".avif", ".heic", ".heif", ".jp2", ".ppm", ".pgm", ".pbm", ".pdf"),
)
VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".flv", ".wmv", ".ogv"),
    *(".ts", ".mts", ".m2ts", ".3gp", ".3g2"),
)
_SUFFIXES = {
    "images": IMAGE_SUFFIXES,
    "videos": VIDEO_SUFFIXES,
    "tar": (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz"),
    "zip": (".zip",),
    "parquet": (".parquet", ".pq"),
    "json": (".json", ".jsonl", ".ndjson", ".json.gz", ".jsonl.gz", ".ndjson.gz"),
    "csv": (".csv", ".tsv", ".csv.gz", ".tsv.gz"),
    "txt": (".txt", ".txt.gz", ".token"),
}
DOCUMENT_NAME = r"(?i)\.(pdf|tiff?)$|^https?://[^?]*\.(pdf|tiff?)[?#]"
"""Matches the path or URL of a file that may have pages."""
IMAGE_NAME = rf"(?i)({'|'.join(map(re.escape, IMAGE_SUFFIXES))})($|\?)"
_LFS_START = b"version https://git-lfs"

MANIFEST_KINDS = ("json", "csv")
"""The kinds of text file that list rows with named columns."""
LOOSE = ("images", "videos")
"""The kinds of corpus in which each file is one row."""


def kind_of(name: str) -> str | None:
    return next((kind for kind, suffixes in _SUFFIXES.items() if name.lower().endswith(suffixes)), None)


def is_image(name: str) -> bool:
    """Whether a name is that of an image, a PDF, or a page such as `a.pdf#page=3`."""
    return split_page(name)[0].lower().endswith(IMAGE_SUFFIXES)


def is_pdf_name(name: str) -> bool:
    file = split_page(name)[0].lower()
    return (file.partition("#")[0].partition("?")[0] if is_url(file) else file).endswith(".pdf")


def may_have_pages(name: str) -> bool:
    return re.search(DOCUMENT_NAME, split_page(name)[0]) is not None


def named_member(blob: Blob, name: str) -> Blob:
    """Add an archive member's name to its blob if it may have pages, since its location does not tell."""
    return {**blob, "member": os.fsencode(name)} if may_have_pages(name) else blob


def is_video(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def is_reference(value: object) -> bool:
    """Whether a value looks like an image's path or URL."""
    return isinstance(value, str) and (is_image(value.strip()) or is_url(value.strip()))


def without_caption_number(path: str) -> str:
    """Drop the caption number from a path such as Flickr's `a.jpg#0`."""
    file, _, number = path.rpartition("#")
    return file if number.isdecimal() and is_image(file) else path


def open_corpus_file(location: str) -> IO[bytes]:
    """Open a manifest, an archive or a table. A Git LFS pointer raises DamagedFileError."""
    file: Any = open_file(location)
    if file.peek(len(_LFS_START)).startswith(_LFS_START):
        file.close()
        raise DamagedFileError(f"{location} is a Git LFS pointer, not the data; run git lfs pull")
    return file
