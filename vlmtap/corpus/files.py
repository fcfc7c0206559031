"""Listing and reading files by location: an absolute path, or s3://bucket/key."""

import io
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from vlmtap.corpus import s3
from vlmtap.corpus.schema import DamagedFileError
from vlmtap.errors import UsageError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".tif", ".tiff", ".bmp"),
    *(".avif", ".heic", ".heif", ".jp2", ".ppm", ".pgm", ".pbm"),
)
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".flv", ".wmv", ".ogv")
_LFS_START = b"version https://git-lfs"
_CLUTTER = ("__MACOSX", "@eaDir")


def is_s3(location: str) -> bool:
    return location.startswith("s3://")


def is_url(location: str) -> bool:
    return location[:8].lower().startswith(("http://", "https://"))


def is_hidden(name: str) -> bool:
    """Whether a relative path passes through something that only the operating system wants."""
    return any((part[:1] == "." and part not in (".", "..")) or part in _CLUTTER for part in name.split("/"))


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_video(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def is_reference(value: object) -> bool:
    """Whether a value looks like an image's path or URL."""
    return isinstance(value, str) and (is_image(value.strip()) or is_url(value.strip()))


def without_caption_number(path: str) -> str:
    """Flickr's caption files write `a.jpg#0` for the first caption of `a.jpg`."""
    file, _, number = path.rpartition("#")
    return file if number.isdecimal() and is_image(file) else path


def absolute(location: str) -> str:
    """A location that means the same in any working folder."""
    if is_s3(location) or is_url(location):
        return location.rstrip("/")
    if "://" in location.removeprefix("file://"):
        raise UsageError(f"{location} cannot be read; give a local path or s3://bucket/prefix")
    return os.path.abspath(os.path.expanduser(location.removeprefix("file://")))


def resolve(root: str, reference: str) -> str:
    """Where a path or URL that a corpus holds points to."""
    if "://" in reference:
        return reference.removeprefix("file://")
    path = reference.replace("\\", "/")
    if path.startswith("/"):
        return path
    if is_s3(root) and "./" in path:  # S3 takes dots literally
        return "s3://" + posixpath.normpath(f"{root.removeprefix('s3://')}/{path}")
    return f"{root}/{path}"


def is_file(location: str) -> bool:
    return s3.size_of(location) is not None if is_s3(location) else os.path.isfile(location)


def children(folder: str) -> Iterator[str]:
    """The names directly in a folder, in no set order. A subfolder's ends with a slash."""
    names = (name for name, _ in s3.listing(folder, False)) if is_s3(folder) else _local_children(folder)
    return (name for name in names if not is_hidden(name))


def listing(folder: str, recursive: bool) -> Iterator[tuple[str, int | None]]:
    """Every file below a folder, or else its children, in a fixed order. S3 gives the sizes for free."""
    if not is_s3(folder):
        return ((name, None) for name in (_local_walk(folder) if recursive else sorted(children(folder))))
    shown = (item for item in s3.listing(folder, recursive) if not is_hidden(item[0]))
    return shown if recursive else iter(sorted(shown))


def open_file(location: str) -> IO[bytes]:
    """A seekable, buffered file."""
    if is_s3(location):
        return io.BufferedReader(s3.open_object(location), buffer_size=1 << 20)
    with _explained(location):
        if os.path.exists(location) and not os.path.isfile(location):  # opening a pipe would hang
            raise UsageError(f"{location} is not a regular file")
        return open(location, "rb")


def open_corpus_file(location: str) -> IO[bytes]:
    """A manifest, archive or table."""
    file: Any = open_file(location)
    if file.peek(len(_LFS_START)).startswith(_LFS_START):
        file.close()
        raise DamagedFileError(f"{location} is a Git LFS pointer, not the data; run git lfs pull")
    return file


def read_range(location: str, offset: int, size: int) -> bytes:
    """Up to `size` bytes from `offset`."""
    if is_s3(location):
        return s3.read_range(location, offset, size)
    with _explained(location), open_file(location) as file:
        file.seek(offset)
        return file.read(max(0, min(size, os.fstat(file.fileno()).st_size - offset)))


def _local_children(folder: str) -> Iterator[str]:
    with _explained(folder), os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir():
                yield entry.name
            elif not (entry.is_symlink() and _leads_back(entry.path)):
                yield f"{entry.name}/"


def _leads_back(link: str) -> bool:
    """Whether a link points to, or above, a folder on the way to it. Following it would never end."""
    target = os.path.realpath(link).rstrip("/") + "/"
    parent = link
    while (parent := os.path.dirname(parent)).strip("/"):
        if f"{os.path.realpath(parent)}/".startswith(target):
            return True
    return False


def _local_walk(folder: str, prefix: str = "") -> Iterator[str]:
    for name in sorted(children(f"{folder}/{prefix}")):
        if name.endswith("/"):
            yield from _local_walk(folder, prefix + name)
        else:
            yield prefix + name


@contextmanager
def _explained(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        shown = location if len(location) <= 300 else f"{location[:300]}..."  # a cell need not be a path
        raise UsageError(f"cannot read {shown}: {error.strerror}") from None
