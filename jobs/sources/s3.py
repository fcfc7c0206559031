"""Reading a corpus from S3, with boto3's standard settings."""

import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from vlmtap.errors import UsageError, VlmtapError

_CLIENT_LOCK = threading.Lock()


def names(folder: str, recursive: bool) -> Iterator[str]:
    """Keys below a prefix, relative to it. Unless `recursive`, subfolders are listed with a closing slash."""
    bucket, prefix = _split(folder.rstrip("/") + "/")
    with _client(folder) as client:
        paginator = client.get_paginator("list_objects_v2")
        for page in paginator.paginate(Bucket=bucket, Prefix=prefix, Delimiter="" if recursive else "/"):
            keys = [item["Key"] for item in page.get("Contents", ()) if not item["Key"].endswith("/")]
            for key in keys + [item["Prefix"] for item in page.get("CommonPrefixes", ())]:
                yield key.removeprefix(prefix)


def size_of(location: str) -> int | None:
    """An object's size, or None if there is no such object."""
    bucket, key = _split(location)
    if not key:
        return None
    with _client(location) as client:
        try:
            return client.head_object(Bucket=bucket, Key=key)["ContentLength"]
        except client.exceptions.ClientError as error:
            if _status(error) == 404:
                return None
            raise


def read_range(location: str, offset: int, size: int) -> bytes:
    from botocore.exceptions import IncompleteReadError, ReadTimeoutError, ResponseStreamingError

    bucket, key = _split(location)
    retries = 2  # boto3 retries the request, but not a body that breaks off
    with _client(location) as client:
        while size > 0:
            try:
                span = f"bytes={offset}-{offset + size - 1}"
                return client.get_object(Bucket=bucket, Key=key, Range=span)["Body"].read()
            except (IncompleteReadError, ReadTimeoutError, ResponseStreamingError):
                if (retries := retries - 1) < 0:
                    raise
            except client.exceptions.ClientError as error:
                if _status(error) == 416:  # the range starts past the end
                    break
                raise
    return b""


class RangeReader(io.RawIOBase):
    """An object as a seekable file."""

    def __init__(self, location: str) -> None:
        size = size_of(location)
        if size is None:
            raise UsageError(f"cannot read {location}: there is no such object")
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


def _status(error: Any) -> int:
    return error.response["ResponseMetadata"]["HTTPStatusCode"]


@contextmanager
def _client(location: str) -> Iterator[Any]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        with _CLIENT_LOCK:
            client = _connect(tuple(item for item in os.environ.items() if item[0].startswith("AWS_")))
        yield client
    except ClientError as error:
        kind = UsageError if _status(error) < 500 else VlmtapError
        reason = error.response["Error"].get("Message") or error.response["Error"].get("Code")
        raise kind(f"cannot read {location}: {reason}") from None
    except BotoCoreError as error:
        reason = " ".join(str(error).split())
        raise UsageError(f"cannot read {location}: {reason}; check the AWS settings") from None


@cache
def _connect(aws_environment: tuple[tuple[str, str], ...]) -> Any:
    """One client for each set of AWS variables, which boto3 itself reads."""
    import boto3
    from botocore.config import Config

    config = Config(connect_timeout=5, retries={"mode": "standard"}, max_pool_connections=32)
    return boto3.Session().client("s3", config=config)
