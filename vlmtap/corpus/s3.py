"""Reading a corpus from S3, with the store's client and its retries."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from vlmtap.errors import StoreError, UsageError

if TYPE_CHECKING:
    from vlmtap.store.s3_client import S3Client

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
    client, prefix = _locate(folder.rstrip("/") + "/")
    for key, size in client.list_keys(prefix, recursive):
        yield key.removeprefix(prefix), None if key.endswith("/") else size


def size_of(location: str) -> int | None:
    """An object's size, or None if there is no such object."""
    client, key = _locate(location)
    try:
        return client.call("head_object", Key=key)["ContentLength"] if key else None
    except FileNotFoundError:
        return None


def read_range(location: str, offset: int, size: int) -> bytes:
    """One request, where `open_object` and a read make two."""
    client, key = _locate(location)
    try:
        span = f"bytes={offset}-{offset + size - 1}"
        return client.call("get_object", Key=key, Range=span)["Body"] if size > 0 else b""
    except FileNotFoundError:
        raise _missing(location) from None
    except StoreError as error:
        if ": InvalidRange:" in str(error):  # it starts past the end, as any range of an empty object does
            return b""
        raise


def open_object(location: str) -> io.RawIOBase:
    from vlmtap.store.s3 import S3File

    try:
        return S3File(*_locate(location))
    except FileNotFoundError:
        raise _missing(location) from None


def _missing(location: str) -> UsageError:
    return UsageError(f"cannot read {location}: there is no such object")


def _locate(location: str) -> tuple["S3Client", str]:
    from vlmtap.store.s3_client import S3Client  # a local corpus need not import boto3

    bucket, _, key = location.removeprefix("s3://").partition("/")
    return S3Client(bucket, _patience.get()), key
