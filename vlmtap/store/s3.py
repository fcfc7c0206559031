"""A store under a prefix of an S3 bucket."""

import io
import logging
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from vlmtap.errors import StoreError
from vlmtap.store.location import Location, StoredFile, Upload
from vlmtap.store.s3_client import PreconditionFailedError, S3Client

PART_BYTES = 8 << 20
_TAIL_BYTES = 64 << 10

logger = logging.getLogger(__name__)


def _condition(replace: bool) -> dict[str, str]:
    return {} if replace else {"IfNoneMatch": "*"}


class S3File(io.RawIOBase):
    """Ranged reads of one version of an object. Its tail, where Parquet's footer is, is fetched once."""

    def __init__(self, client: S3Client, key: str) -> None:
        self._client = client
        self._key = key
        self._position = 0
        head = client.call("head_object", Key=key)
        self._size, self._etag = head["ContentLength"], head["ETag"]
        self._tail_start = max(0, self._size - _TAIL_BYTES)

    @cached_property
    def _tail(self) -> bytes:
        return self._fetch(self._tail_start, self._size)

    def _fetch(self, start: int, stop: int) -> bytes:
        if start >= stop:
            return b""
        span = f"bytes={start}-{stop - 1}"
        return self._client.call("get_object", Key=self._key, Range=span, IfMatch=self._etag)["Body"]

    def read(self, size: int | None = -1) -> bytes:
        start = min(self._position, self._size)
        stop = self._size if size is None or size < 0 else min(start + size, self._size)
        self._position = stop
        if start >= self._tail_start:
            return self._tail[start - self._tail_start : stop - self._tail_start]
        return self._fetch(start, stop)

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


class S3Upload(Upload):
    """Multipart even when small: a later job can abort that, but could not stop a plain put."""

    def __init__(self, client: S3Client, key: str) -> None:
        self._client = client
        self._key = key
        self._buffer = bytearray()
        self._parts: list[dict[str, Any]] = []
        self._id: str | None = client.call("create_multipart_upload", Key=key)["UploadId"]

    def _append(self, data: memoryview) -> None:
        rest = data.cast("B")
        while rest:
            # Parts grow, because an upload has at most 10,000.
            room = (PART_BYTES << len(self._parts) // 1000) - len(self._buffer)
            self._buffer += rest[:room]
            if len(rest) >= room:
                self._send_part()
            rest = rest[room:]

    def _send_part(self) -> None:
        number = len(self._parts) + 1
        answer = self._client.call(
            "upload_part", Key=self._key, UploadId=self._id, PartNumber=number, Body=self._buffer
        )
        self._parts.append({"PartNumber": number, "ETag": answer["ETag"]})
        self._buffer = bytearray()

    def publish(self, *, replace: bool, guard: Callable[[], None]) -> bool:
        if self._buffer or not self._parts:
            self._send_part()
        guard()
        try:
            self._client.call(
                "complete_multipart_upload",
                Key=self._key,
                UploadId=self._id,
                MultipartUpload={"Parts": self._parts},
                **_condition(replace),
            )
        except PreconditionFailedError:
            return False
        except StoreError:
            # When the answer to a success is lost, the retry finds the upload gone.
            if replace or not _exists(self._client, self._key):
                raise
            return False
        self._id = None
        return True

    def _drop(self) -> None:
        self._buffer = bytearray()
        if self._id is not None:
            try:
                hasty = S3Client(self._client.bucket, patience=0)
                hasty.call("abort_multipart_upload", Key=self._key, UploadId=self._id)
            except (StoreError, FileNotFoundError) as error:
                logger.info("while discarding an upload: %s", error)


def _exists(client: S3Client, key: str) -> bool:
    try:
        client.call("head_object", Key=key)
    except FileNotFoundError:
        return False
    return True


class S3Prefix(Location):
    def __init__(self, bucket: str, prefix: str, patience: float) -> None:
        self._client = S3Client(bucket, patience)
        self._prefix = f"{prefix}/" if prefix else ""
        self.url = f"s3://{bucket}/{prefix}".rstrip("/")

    def list(self, prefix: str = "") -> Iterator[StoredFile]:
        for key, size in self._client.list_keys(self._prefix + prefix):
            yield StoredFile(key.removeprefix(self._prefix), size)

    def exists(self, name: str) -> bool:
        return _exists(self._client, self._prefix + name)

    def read(self, name: str) -> bytes:
        return self._client.call("get_object", Key=self._prefix + name)["Body"]

    def open(self, name: str) -> S3File:
        return S3File(self._client, self._prefix + name)

    def put(self, name: str, data: bytes, *, replace: bool) -> bool:
        try:
            self._client.call("put_object", Key=self._prefix + name, Body=data, **_condition(replace))
        except PreconditionFailedError:
            return False
        return True

    def upload(self, name: str) -> Upload:
        return S3Upload(self._client, self._prefix + name)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._client.call("delete_object", Key=self._prefix + name)

    def clean(self, prefixes: tuple[str, ...]) -> None:
        for key, upload_id in self._uploads():
            name = key.removeprefix(self._prefix)
            # `part-2/` or the like may be another store, inside this one's prefix.
            if any(name.startswith(prefix) and "/" not in name[len(prefix) :] for prefix in prefixes):
                try:
                    self._client.call("abort_multipart_upload", Key=key, UploadId=upload_id)
                except StoreError:
                    if (key, upload_id) in self._uploads():  # else its owner just ended it
                        raise

    def _uploads(self) -> Iterator[tuple[str, str]]:
        after: dict[str, str] = {}
        while True:
            page = self._client.call("list_multipart_uploads", Prefix=self._prefix, **after)
            yield from ((item["Key"], item["UploadId"]) for item in page.get("Uploads", ()))
            if not page.get("IsTruncated"):
                return
            after = {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}

    def probe(self) -> None:
        name = f".vlmtap-{uuid.uuid4().hex}"
        self.put(name, b"probe", replace=True)
        try:
            if self.put(name, b"probe", replace=False):
                raise StoreError(f"{self.url}: this server ignores If-None-Match, which a store needs")
        finally:
            self.delete(name)
        next(self._uploads(), None)  # a permission of its own, which a job would otherwise wait for
