"""A store under a prefix of an S3 bucket."""

import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain, islice, takewhile
from typing import Any
from urllib.parse import quote, unquote

from vlmtap.errors import StoreError
from vlmtap.io.s3.client import S3Client, write_condition
from vlmtap.io.s3.errors import PreconditionFailedError, UploadGoneError
from vlmtap.io.s3.filesystem import Info, S3FileSystem
from vlmtap.store.backends.base import UPLOADS, Location, StoredFile, Upload
from vlmtap.store.backends.s3_upload import S3Upload

_PAGE_KEYS = 1000

_lists_uploads: dict[str, bool] = {}
"""For each store's URL, whether its server can list open multipart uploads by prefix.

MinIO cannot, so there each upload leaves a marker object for `clean` to find.
"""


class S3Prefix(Location):
    def __init__(self, bucket: str, prefix: str, retry_seconds: float) -> None:
        self._client, self._files = S3Client(bucket, retry_seconds), S3FileSystem(retry_seconds)
        self._prefix = f"{prefix}/" if prefix else ""
        self._root = f"{bucket}/{self._prefix}"
        self.url = f"s3://{self._root}".rstrip("/")

    def list(self, prefix: str = "") -> Iterator[StoredFile]:
        return map(self._stored_file, self._files.iter_prefix(self._root + prefix))

    def _stored_file(self, info: Info) -> StoredFile:
        return StoredFile(info["name"].removeprefix(self._root), info["size"], info["ETag"])

    def list_digests(self, prefix: str) -> Iterator[StoredFile]:
        listing = self.list(prefix)
        yield from (page := list(islice(listing, _PAGE_KEYS)))
        if len(page) == _PAGE_KEYS:
            splits = [split for digit in "123456789abcdef" if (split := prefix + digit) > page[-1].name]
            with ThreadPoolExecutor(len(splits) + 1) as threads:
                span = partial(self._list_span, prefix)
                yield from chain.from_iterable(threads.map(span, [page[-1].name, *splits], [*splits, None]))

    def _list_span(self, prefix: str, after: str, last: str | None) -> Sequence[StoredFile]:
        files = map(self._stored_file, self._files.iter_prefix(self._root + prefix, after=self._root + after))
        return list(takewhile(lambda file: last is None or file.name <= last, files))

    def exists(self, name: str) -> bool:
        return self._files.isfile(self._root + name)

    def read(self, name: str) -> bytes:
        return self._files.cat_file(self._root + name)

    def _open(self, name: str) -> tuple[Any, str]:
        file = self._files.open(self._root + name, cache_type="none", tail_bytes=self.tail_bytes)
        return file, file.details["ETag"]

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

    def try_write(self) -> None:
        name = f".vlmtap-{uuid.uuid4().hex}"
        next(self._uploads(), None)  # This needs its own permission; find out now, before a job waits for it.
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
