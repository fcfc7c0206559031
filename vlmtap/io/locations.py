"""Naming, listing and reading files: local paths, and remote locations through fsspec.

Local files use `os` directly, because fsspec's local listing stats every file and follows links in circles.
"""

import io
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from stat import S_ISREG
from typing import IO, Any, NamedTuple

import fsspec

from vlmtap.errors import StoreError, UsageError, VlmtapError
from vlmtap.io.credentials import redact

# Only these schemes are opened, since a manifest's cells are locations too and fsspec knows many more.
_EXTRAS = {"s3": None, "hf": None, "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure"}
_VERSION_KEYS = ("ETag", "etag", "blob_id")
_CLUTTER = ("__MACOSX", "@eaDir")
_BUFFER_BYTES = 1 << 20

_retry_seconds = ContextVar("patience", default=120.0)


class FileInfo(NamedTuple):
    size: int
    version: str | None
    """Changes when the file is written: a local file's modification time, or an object's ETag."""


Listing = Iterator[tuple[str, FileInfo | None]]
"""Pairs of a relative name and its info. Only remote files have info, which their listing includes."""


class MissingFileError(UsageError):
    """Nothing exists at a location."""


def is_url(location: str) -> bool:
    return location[:8].lower().startswith(("http://", "https://"))


def is_remote(location: str) -> bool:
    """Whether a location is in an object store or on the Hugging Face hub."""
    return "://" in location and location[0] != "/" and not is_url(location)


def is_hidden(name: str) -> bool:
    """Whether a relative path has a hidden part, such as `.git` or `__MACOSX`."""
    return any((part[:1] == "." and part not in (".", "..")) or part in _CLUTTER for part in name.split("/"))


def absolute(location: str) -> str:
    """A location that means the same in any working folder."""
    location = location.removeprefix("file://")
    if is_remote(location):
        _scheme(location)
    return location.rstrip("/") if "://" in location else os.path.abspath(os.path.expanduser(location))


def resolve(root: str, reference: str) -> str:
    """Where a path or URL points to, if relative paths start from `root`."""
    if "://" in reference:
        return reference.removeprefix("file://")
    path = reference.replace("\\", "/")
    if path.startswith("/"):
        return path
    if "./" in path and is_remote(root):  # Object stores take dots literally.
        scheme, _, folder = root.partition("://")
        return f"{scheme}://{posixpath.normpath(f'{folder}/{path}')}"
    return f"{root}/{path}"


@contextmanager
def short_retries() -> Iterator[None]:
    """Within this context, report an unreachable S3 server in seconds, not after two minutes."""
    token = _retry_seconds.set(3.0)
    try:
        yield
    except StoreError as error:
        raise UsageError(str(error)) from None
    finally:
        _retry_seconds.reset(token)


def stat(location: str) -> FileInfo | None:
    """A file's size and version, or None if there is no such file."""
    if is_remote(location):
        with suppress(MissingFileError), _explained(location):
            return _file_info(_file_system(location).info(location))
    else:
        with suppress(OSError, ValueError):
            if S_ISREG((status := os.stat(location)).st_mode):
                return FileInfo(status.st_size, str(status.st_mtime_ns))
    return None


def is_file(location: str) -> bool:
    return stat(location) is not None


def is_folder(location: str) -> bool:
    return any(children(location)) if is_remote(location) else os.path.isdir(location)


def children(folder: str) -> Listing:
    """List a folder's entries that are not hidden, in any order. A subfolder's name ends with a slash."""
    found = _remote_children(folder) if is_remote(folder) else _local_children(folder)
    return (child for child in found if not is_hidden(child[0]))


def walk(folder: str) -> Listing:
    """Every file below a folder that is not hidden, in the order of their paths."""
    if folder.startswith("s3://"):  # One listing covers all the subfolders.
        start = len(folder.removeprefix("s3://").rstrip("/")) + 1
        found = ((info["name"][start:], _file_info(info)) for info in _file_system(folder).iter_files(folder))
        yield from (file for file in found if not is_hidden(file[0]))
        return
    for name, info in sorted(children(folder)):
        if name.endswith("/"):
            yield from ((name + rest, info) for rest, info in walk(f"{folder.rstrip('/')}/{name}"))
        else:
            yield name, info


def open_file(location: str) -> IO[bytes]:
    """A seekable, buffered file."""
    with _explained(location):
        if is_remote(location):
            file = _file_system(location).open(location, "rb", cache_type="none")
            return io.BufferedReader(_RemoteFile(location, file), _BUFFER_BYTES)
        if os.path.exists(location) and not os.path.isfile(location):  # Opening a pipe would hang.
            raise UsageError(f"{location} is not a regular file")
        return open(location, "rb")


def read_range(location: str, offset: int, size: int) -> bytes:
    """Up to `size` bytes from `offset`."""
    with _explained(location):
        if is_remote(location):
            # The hub's file system would read 5 MB ahead.
            options = {"cache_type": "none"} if location.startswith("hf://") else {}
            return (
                _file_system(location).cat_file(location, offset, offset + size, **options) if size else b""
            )
        with open_file(location) as file:
            file.seek(offset)
            return file.read(max(0, min(size, os.fstat(file.fileno()).st_size - offset)))


class _RemoteFile(io.RawIOBase):
    """Wraps a remote file's errors, so that a parser does not mistake a lost connection for damage."""

    def __init__(self, location: str, file: Any) -> None:
        self._location, self._file = location, file

    def readinto(self, buffer: Any) -> int:
        with _explained(self._location):
            return self._file.readinto(buffer)

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        # zipfile expects the error that a local file gives.
        if whence == io.SEEK_END and offset < -self._file.size:
            raise OSError("seek before the start of the file")
        return self._file.seek(offset, whence)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def _scheme(location: str) -> str:
    if (scheme := location.partition("://")[0]) not in _EXTRAS:
        raise UsageError(f"cannot read {_shown(location)}; give a path, or an s3, hf, gs or az location")
    return scheme


def _file_system(location: str) -> Any:
    scheme = _scheme(location)
    if scheme == "s3":
        from vlmtap.io.s3.filesystem import S3FileSystem  # Importing boto3 is slow.

        return S3FileSystem(_retry_seconds.get())
    try:
        return fsspec.filesystem(scheme)
    except ImportError as error:
        if extra := _EXTRAS[scheme]:
            raise UsageError(f"reading {scheme}:// needs pip install 'vlmtap[{extra}]'") from error
        raise


def _file_info(info: dict[str, Any]) -> FileInfo | None:
    if info["type"] != "file":
        return None
    return FileInfo(info["size"], next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), None))


def _remote_children(folder: str) -> Listing:
    folder = folder.rstrip("/")
    with suppress(MissingFileError), _explained(folder):  # An object store has no empty folders.
        file_system = _file_system(folder)
        if folder.startswith("s3://"):  # It lists a page at a time, and callers often stop early.
            found = file_system.iter_prefix(f"{folder}/", recursive=False)
        else:
            found = file_system.ls(folder, detail=True, refresh=True)
        for info in found:
            # Some back ends list the folder itself, or the marker that a console wrote for it.
            if (path := info["name"].rstrip("/")) != folder.partition("://")[2]:
                yield posixpath.basename(path) + "/" * (info["type"] == "directory"), _file_info(info)


def _local_children(folder: str) -> Listing:
    with _explained(folder), os.scandir(folder or "/") as entries:
        for entry in entries:
            if not entry.is_dir():
                yield entry.name, None
            elif not (entry.is_symlink() and _leads_back(entry.path)):
                yield f"{entry.name}/", None


def _leads_back(link: str) -> bool:
    """Whether a link points to, or above, a folder on the way to it. Following it would never end."""
    target = os.path.realpath(link).rstrip("/") + "/"
    parent = link
    while (parent := os.path.dirname(parent)).strip("/"):
        if f"{os.path.realpath(parent)}/".startswith(target):
            return True
    return False


def _shown(location: str) -> str:
    """Shorten and redact a location for a message. A manifest's cell may be very long."""
    return redact(location if len(location) <= 300 else f"{location[:300]}...")


@contextmanager
def _explained(location: str) -> Iterator[None]:
    try:
        yield
    except VlmtapError:
        raise
    except FileNotFoundError as error:
        cause = "there is no such object" if is_remote(location) else error.strerror
        raise MissingFileError(f"cannot read {_shown(location)}: {cause}") from None
    except Exception as error:  # The back ends' errors share no base class.
        cause = getattr(error, "strerror", None) or redact(" ".join(str(error).split()))
        raise UsageError(f"cannot read {_shown(location)}: {cause}") from error
