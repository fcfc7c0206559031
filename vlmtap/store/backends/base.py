"""`Location` and `Upload`: the file operations that a store needs from a folder or from S3."""

import copy
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import pyarrow as pa

from vlmtap.errors import StoreError

UPLOADS = "_tmp/"


class StoredFile(NamedTuple):
    name: str
    """Relative to the location, with `/` between folders."""
    size: int
    version: str = ""
    """An ETag, or a size and modification time. It changes when the file is replaced, or copied."""


class Upload(ABC):
    """A write-only file that appears atomically on `publish`, or not at all. pyarrow can write to it."""

    closed = False
    size = 0
    _discarded = False

    def write(self, data: Any) -> int:
        view = memoryview(data)
        # A Parquet writer adds its footer when it is closed or collected, even after a failure.
        if not self._discarded:
            self._append(view)
        self.size += view.nbytes
        return view.nbytes

    def discard(self) -> None:
        """Drop the data unless it is published. This never raises; `Location.clean` removes any leftovers."""
        if not self._discarded:
            self._discarded = True
            self._drop()

    @abstractmethod
    def publish(self, *, replace: bool, guard: Callable[[], None]) -> bool:
        """Make the file visible under its name. Return False if the name is taken and `replace` is not set.

        `guard` is called just before, and may raise. If `Location.clean` runs after it, publishing fails.
        """

    @abstractmethod
    def _append(self, data: memoryview) -> None: ...

    @abstractmethod
    def _drop(self) -> None: ...


class Location(ABC):
    """A folder or an S3 prefix.

    A missing file raises FileNotFoundError, and any other failure raises StoreError.
    """

    url: str
    tail_bytes = 64 << 10
    """How many bytes of a file's end `open` prefetches on S3, to get a Parquet footer in one request."""
    _pinned: Mapping[str, str] = {}

    def pinned(self, versions: Mapping[str, str]) -> Self:
        """Return a copy whose `open` raises StoreError if one of these files has a different version."""
        location = copy.copy(self)
        location._pinned = versions
        return location

    def open(self, name: str) -> pa.NativeFile | io.RawIOBase:
        """Open a seekable file that fetches only the bytes that are read."""
        file, version = self._open(name)
        if self._pinned.get(name, version) != version:
            file.close()
            raise self.changed(name)
        return file

    def changed(self, name: str) -> StoreError:
        return StoreError(f"{self.url}/{name} changed while in use; open the store again")

    @abstractmethod
    def list(self, prefix: str = "") -> Iterator[StoredFile]:
        """Every file, at any depth, whose name starts with `prefix`."""

    def list_digests(self, prefix: str) -> Iterator[StoredFile]:
        """Like `list`, but faster if many names consist of `prefix` and a hex digest, as shards' do."""
        return self.list(prefix)

    @abstractmethod
    def exists(self, name: str) -> bool: ...

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    @abstractmethod
    def _open(self, name: str) -> tuple[pa.NativeFile | io.RawIOBase, str]:
        """The open file and its version."""

    @abstractmethod
    def put(self, name: str, data: bytes, *, replace: bool) -> bool:
        """Write a small file atomically. Return False if the name is taken and `replace` is not set."""

    @abstractmethod
    def upload(self, name: str) -> Upload: ...

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file, if it is there."""

    @abstractmethod
    def clean(self, prefixes: tuple[str, ...]) -> None:
        """Abort every unpublished upload whose name starts with one of `prefixes`."""

    @abstractmethod
    def try_write(self) -> None:
        """Raise StoreError unless files can be written here. Leaves nothing behind."""
