"""What a store needs from the place that holds it."""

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
    """Changes when the file is replaced. A copy of the file may have another."""


class Upload(ABC):
    """A file that appears whole, on `publish`, or not at all. pyarrow can write to it."""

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
        """Drop whatever is not published. This never raises: `Location.clean` gets what it misses."""
        if not self._discarded:
            self._discarded = True
            self._drop()

    @abstractmethod
    def publish(self, *, replace: bool, guard: Callable[[], None]) -> bool:
        """Give the file its name. False if the name is taken and `replace` is not set.

        `guard` runs last, and may raise. A `Location.clean` after it makes publishing fail.
        """

    @abstractmethod
    def _append(self, data: memoryview) -> None: ...

    @abstractmethod
    def _drop(self) -> None: ...


class Location(ABC):
    """A folder or an S3 prefix. A missing file is a FileNotFoundError, any other fault a StoreError."""

    url: str
    tail_bytes = 64 << 10
    """How much of a file's end `open` fetches in its first request, where requests are costly."""
    _pinned: Mapping[str, str] = {}

    def pinned(self, versions: Mapping[str, str]) -> Self:
        """A copy whose `open` refuses each of these files once it no longer has the given version."""
        location = copy.copy(self)
        location._pinned = versions
        return location

    def open(self, name: str) -> pa.NativeFile | io.RawIOBase:
        """A seekable file that fetches only what is read."""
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
        """As `list`, but faster where many names go on from `prefix` with a digest in hex."""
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
        """Write a small file at once. False if the name is taken and `replace` is not set."""

    @abstractmethod
    def upload(self, name: str) -> Upload: ...

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file, if it is there."""

    @abstractmethod
    def clean(self, prefixes: tuple[str, ...]) -> None:
        """End every unpublished upload whose name starts with one of `prefixes`."""

    @abstractmethod
    def try_write(self) -> None:
        """Raise StoreError unless files can be written here. Leaves nothing behind."""
