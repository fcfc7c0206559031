"""A store under a prefix of an S3 bucket."""

import io
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain, islice, takewhile
from typing import Any
from urllib.parse import quote, unquote

from vlmtap.errors import StoreError
from vlmtap.store.location import UPLOADS, Location, StoredFile, Upload
from vlmtap.store.s3_client import PreconditionFailedError, S3Client, UploadGoneError, write_condition
from vlmtap.store.s3_upload import S3Upload

_PAGE_KEYS = 1000

_lists_uploads: dict[str, bool] = {}
"""By store. MinIO lists no uploads under a prefix, so there each leaves a marker for `clean` to find."""


class S3File(io.RawIOBase):
    """Ranged reads of one version of an object. Opening fetches its tail, where Parquet's footer is."""

    def __init__(self, client: S3Client, key: str, tail_bytes: int = Location.tail_bytes) -> None:
        self._client = client
        self._key = key
        self._position = 0
        try:
            answer = client.call("get_object", Key=key, Range=f"bytes=-{tail_bytes}")
        except StoreError as error:
            if ": InvalidRange:" not in str(error):  # an empty object has no tail
                raise
            answer = client.call("get_object", Key=key)
        self._tail, self._etag = answer["Body"], answer["ETag"]
        self._size = int(answer.get("ContentRange", "").rpartition("/")[2] or len(self._tail))
        self._tail_start = self._size - len(self._tail)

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


class S3Prefix(Location):
    def __init__(self, bucket: str, prefix: str, patience: float) -> None:
        self._client = S3Client(bucket, patience)
        self._prefix = f"{prefix}/" if prefix else ""
        self.url = f"s3://{bucket}/{prefix}".rstrip("/")

    def list(self, prefix: str = "") -> Iterator[StoredFile]:
        for key, size in self._client.list_keys(self._prefix + prefix):
            yield StoredFile(key.removeprefix(self._prefix), size)

    def list_digests(self, prefix: str) -> Iterator[StoredFile]:
        listing = self.list(prefix)
        yield from (page := list(islice(listing, _PAGE_KEYS)))
        if len(page) == _PAGE_KEYS:
            splits = [split for digit in "123456789abcdef" if (split := prefix + digit) > page[-1].name]
            with ThreadPoolExecutor(len(splits) + 1) as threads:
                span = partial(self._list_span, prefix)
                yield from chain.from_iterable(threads.map(span, [page[-1].name, *splits], [*splits, None]))

    def _list_span(self, prefix: str, after: str, last: str | None) -> Sequence[StoredFile]:
        keys = self._client.list_keys(self._prefix + prefix, after=self._prefix + after)
        files = (StoredFile(key.removeprefix(self._prefix), size) for key, size in keys)
        return list(takewhile(lambda file: last is None or file.name <= last, files))

    def exists(self, name: str) -> bool:
        return self._client.exists(self._prefix + name)

    def read(self, name: str) -> bytes:
        return self._client.call("get_object", Key=self._prefix + name)["Body"]

    def open(self, name: str) -> S3File:
        return S3File(self._client, self._prefix + name, self.tail_bytes)

    def put(self, name: str, data: bytes, *, replace: bool) -> bool:
        try:
            self._client.call("put_object", Key=self._prefix + name, Body=data, **write_condition(replace))
        except PreconditionFailedError:
            return False
        return True

    def upload(self, name: str) -> Upload:
        upload = S3Upload(self._client, self._prefix + name)
        if self.url not in _lists_uploads:
            _lists_uploads[self.url] = (self._prefix + name, upload.id) in self._uploads()
        if not _lists_uploads[self.url]:
            upload.mark(f"{self._prefix}{UPLOADS}{quote(name, safe='')}/{quote(upload.id, safe='')}")
        return upload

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
        for marker in self.list(UPLOADS):
            name, _, upload_id = map(unquote, marker.name.removeprefix(UPLOADS).partition("/"))
            if name.startswith(prefixes):
                with suppress(UploadGoneError):
                    self._client.call("abort_multipart_upload", Key=self._prefix + name, UploadId=upload_id)
                self.delete(marker.name)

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
        next(self._uploads(), None)  # a permission of its own, which a job would otherwise wait for
        try:
            self._upload_probe(name)
            if self.put(name, b"probe", replace=False) or self._upload_probe(name):
                raise StoreError(
                    f"{self.url}: this server ignores If-None-Match, which a store needs; "
                    "extract into a folder and copy that there"
                )
        finally:
            self.delete(name)

    def _upload_probe(self, name: str) -> bool:
        upload = self.upload(name)
        try:
            upload.write(b"probe")
            return upload.publish(replace=False, guard=lambda: None)
        finally:
            upload.discard()
