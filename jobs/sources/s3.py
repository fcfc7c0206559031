"""Reading a corpus from S3, with the store's client and its retries."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from vlmtap.errors import StoreError, UsageError

_patience = ContextVar("patience", default=120.0)


@contextmanager
def impatient() -> Iterator[None]:
    """A running job waits out an outage. A first look at a corpus should report it within seconds."""
    token = _patience.set(3.0)
    try:
        yield
    except StoreError as error:
        raise UsageError(str(error)) from None
    finally:
        _patience.reset(token)


def listing(folder: str, recursive: bool) -> Iterator[tuple[str, int | None]]:
    """Keys below a prefix, relative to it, and sizes. Unless `recursive`, subfolders end in a slash."""
    bucket, prefix = _split(folder.rstrip("/") + "/")
    arguments = {"Prefix": prefix} if recursive else {"Prefix": prefix, "Delimiter": "/"}
    while True:
        page = _call(bucket, "list_objects_v2", **arguments)
        for item in page.get("Contents", ()):
            if not item["Key"].endswith("/"):
                yield item["Key"].removeprefix(prefix), item["Size"]
        for item in page.get("CommonPrefixes", ()):
            yield item["Prefix"].removeprefix(prefix), None
        if not page.get("IsTruncated"):
            return
        arguments["ContinuationToken"] = page["NextContinuationToken"]


def size_of(location: str) -> int | None:
    """An object's size, or None if there is no such object."""
    bucket, key = _split(location)
    try:
        return _call(bucket, "head_object", Key=key)["ContentLength"] if key else None
    except FileNotFoundError:
        return None


def read_range(location: str, offset: int, size: int) -> bytes:
    bucket, key = _split(location)
    try:
        return (
            _call(bucket, "get_object", Key=key, Range=f"bytes={offset}-{offset + size - 1}")["Body"]
            if size > 0
            else b""
        )
    except FileNotFoundError:
        raise _missing(location) from None
    except StoreError as error:
        if ": InvalidRange:" in str(error):  # it starts past the end, as any range of an empty object does
            return b""
        raise


class RangeReader(io.RawIOBase):
    """An object as a seekable file."""

    def __init__(self, location: str) -> None:
        size = size_of(location)
        if size is None:
            raise _missing(location)
        self._location, self._size, self._position = location, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = read_range(self._location, self._position, min(len(buffer), self._size - self._position))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _split(location: str) -> tuple[str, str]:
    bucket, _, key = location.removeprefix("s3://").partition("/")
    return bucket, key


def _missing(location: str) -> UsageError:
    return UsageError(f"cannot read {location}: there is no such object")


def _call(bucket: str, operation: str, **arguments: Any) -> dict[str, Any]:
    from vlmtap.store.s3_client import S3Client  # a local corpus need not import boto3

    return S3Client(bucket, _patience.get()).call(operation, **arguments)
