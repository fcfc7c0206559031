"""An S3 multipart upload that sends its parts in parallel."""

import io
import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from vlmtap.errors import StoreError
from vlmtap.io.s3.client import S3Client, write_condition
from vlmtap.io.s3.errors import ConflictError, PreconditionFailedError, UploadGoneError
from vlmtap.store.backends.base import Upload

PART_BYTES = 8 << 20
PARTS_IN_FLIGHT = 8
"""An upload buffers this many parts, plus the one being filled. After that, `write` blocks."""

logger = logging.getLogger(__name__)


def _part_bytes(earlier_parts: int) -> int:
    """Return the next part's size. Some servers need equal parts, so it grows only near S3's 10,000."""
    return PART_BYTES << max(earlier_parts - 9000, 0) // 125


class S3Upload(Upload):
    """A file's upload to S3. Even a small one is multipart, because a later job can abort that.

    It could not stop a plain PUT.
    """

    def __init__(self, client: S3Client, key: str) -> None:
        self._client = client
        self._key = key
        self._buffer = io.BytesIO()
        self._etags: list[str] = []
        self._in_flight: deque[Future[str]] = deque()
        self._threads = ThreadPoolExecutor(PARTS_IN_FLIGHT, "part")
        self._published = False
        self.id: str = client.call("create_multipart_upload", Key=key)["UploadId"]
        self._marker: str | None = None

    def mark(self, key: str) -> None:
        """Keep an empty marker object at `key` for as long as the upload is open."""
        self._client.call("put_object", Key=key, Body=b"")
        self._marker = key

    @property
    def _parts(self) -> int:
        return len(self._etags) + len(self._in_flight)

    def _append(self, data: memoryview) -> None:
        rest = data.cast("B")
        while rest:
            room = _part_bytes(self._parts) - self._buffer.tell()
            self._buffer.write(rest[:room])
            if len(rest) >= room:
                self._start_part()
            rest = rest[room:]

    def _start_part(self) -> None:
        self._wait(leaving=PARTS_IN_FLIGHT - 1)
        # botocore sends bytes in blocks. A bytearray would have to leave whole within the connect timeout.
        self._in_flight.append(self._threads.submit(self._send, self._parts + 1, self._buffer.getvalue()))
        self._buffer = io.BytesIO()

    def _send(self, number: int, data: bytes) -> str:
        return self._call("upload_part", PartNumber=number, Body=data)["ETag"]

    def _wait(self, leaving: int) -> None:
        # A part that failed stays first in line, so the file can never be published without it.
        while len(self._in_flight) > leaving:
            self._etags.append(self._in_flight[0].result())
            self._in_flight.popleft()

    def _call(self, operation: str, **arguments: Any) -> dict[str, Any]:
        return self._client.call(operation, Key=self._key, UploadId=self.id, **arguments)

    def publish(self, *, replace: bool, guard: Callable[[], None]) -> bool:
        if self._buffer.tell() or not self._parts:
            self._start_part()
        self._wait(leaving=0)
        parts = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(self._etags, 1)]
        guard()
        try:
            self._call(
                "complete_multipart_upload", MultipartUpload={"Parts": parts}, **write_condition(replace)
            )
        except PreconditionFailedError:
            return False
        except (StoreError, ConflictError):
            # When the answer to a success is lost, the retry finds the upload gone.
            if replace or not self._client.exists(self._key):
                raise
            return False
        self._published = True
        return True

    def _drop(self) -> None:
        self._buffer = io.BytesIO()
        self._threads.shutdown(wait=False, cancel_futures=True)
        with_short_retries = self._client.with_short_retries()
        try:
            if not self._published:
                with suppress(UploadGoneError):
                    with_short_retries.call("abort_multipart_upload", Key=self._key, UploadId=self.id)
            if self._marker is not None:
                with_short_retries.call("delete_object", Key=self._marker)
        except (StoreError, FileNotFoundError) as error:
            logger.info("while discarding an upload: %s", error)
