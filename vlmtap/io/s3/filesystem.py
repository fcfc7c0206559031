"""S3 as a read-only fsspec file system. Corpora and stores are both read through it.

s3fs pins an exact botocore, and pyarrow's S3 file system takes no profile, so neither can serve here.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from vlmtap.io.s3.client import S3Client
from vlmtap.io.s3.errors import InvalidRangeError

Info = dict[str, Any]
"""fsspec's description of a path: `name`, `size` and `type`, and for a file also `ETag`."""


class S3FileSystem(AbstractFileSystem):
    """Paths are `[NAME@]bucket/key`. Each request is retried for `retry_seconds` seconds."""

    protocol = "s3"
    cachable = False

    def __init__(self, retry_seconds: float = 120.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._retry_seconds = retry_seconds

    def locate(self, path: str) -> tuple[S3Client, str]:
        """The client for a path's bucket, and the path's key."""
        bucket, _, key = path.removeprefix("s3://").partition("/")
        return S3Client(bucket, self._retry_seconds), key

    def iter_prefix(self, path: str, recursive: bool = True, after: str = "") -> Iterator[Info]:
        """Lists the objects whose path starts with `path`, a page at a time, from the path `after` on.

        Unless `recursive`, a subfolder is listed in place of its objects.
        """
        client, prefix = self.locate(path)
        arguments = {"Prefix": prefix} if recursive else {"Prefix": prefix, "Delimiter": "/"}
        start = {"StartAfter": self.locate(after)[1]} if after else {}
        while True:
            page = client.call("list_objects_v2", **arguments, **start)
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):  # a marker that consoles write for a folder
                    yield _file(f"{client.bucket}/{item['Key']}", item["Size"], item.get("ETag", ""))
            for item in page.get("CommonPrefixes", ()):
                yield _folder(f"{client.bucket}/{item['Prefix']}")
            if not page.get("IsTruncated"):
                return
            start = {"ContinuationToken": page["NextContinuationToken"]}

    def iter_files(self, path: str) -> Iterator[Info]:
        """Every file below a folder, in the order of their keys."""
        return self.iter_prefix(f"{self._strip_protocol(path)}/")

    def ls(self, path: str, detail: bool = True, **kwargs: Any) -> list[Any]:
        found = list(self.iter_prefix(f"{self._strip_protocol(path)}/", recursive=False))
        if not found and (own := self.info(path))["type"] == "file":
            found = [own]
        return found if detail else [item["name"] for item in found]

    def find(
        self, path: str, maxdepth: int | None = None, withdirs: bool = False, detail: bool = False, **kw: Any
    ) -> Any:
        if maxdepth is None and not withdirs:  # one listing, where fsspec would list each folder
            found = {item["name"]: item for item in self.iter_files(path)}
            if found:
                return found if detail else list(found)
        return super().find(path, maxdepth, withdirs, detail, **kw)

    def info(self, path: str, **kwargs: Any) -> Info:
        path = self._strip_protocol(path)
        client, key = self.locate(path)
        if key:
            with suppress(FileNotFoundError):
                answer = client.call("head_object", Key=key)
                return _file(path, answer["ContentLength"], answer["ETag"])
            if not client.call("list_objects_v2", Prefix=f"{key}/", MaxKeys=1).get("Contents"):
                raise FileNotFoundError(f"s3://{path}")
        return _folder(path)

    # fsspec's own versions of these three answer False to any error, refused credentials included.
    def exists(self, path: str, **kwargs: Any) -> bool:
        return self.isfile(path) or self.isdir(path)

    def isfile(self, path: str) -> bool:
        client, key = self.locate(path)
        return bool(key) and client.exists(key)

    def isdir(self, path: str) -> bool:
        try:
            return self.info(path)["type"] == "directory"
        except FileNotFoundError:
            return False

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **kwargs: Any) -> bytes:
        """Read a byte range in one request, or in two if a bound is negative."""
        start = start or 0
        if min(start, end or 0) < 0:
            start, end, _ = slice(start, end).indices(self.size(path))
        if end is not None and start >= end:
            return b""
        client, key = self.locate(path)
        span = {"Range": f"bytes={start}-{'' if end is None else end - 1}"} if start or end else {}
        try:
            return client.call("get_object", Key=key, **span)["Body"]
        except InvalidRangeError:
            return b""

    def _open(self, path: str, mode: str = "rb", **kwargs: Any) -> "S3File":
        if mode != "rb":
            raise ValueError(f"cannot write to s3://{path} through this file system")
        return S3File(self, path, **kwargs)


class S3File(AbstractBufferedFile):
    """Reads one version of an object. Opening fetches its last `tail_bytes`, where Parquet's footer is."""

    def __init__(self, fs: S3FileSystem, path: str, tail_bytes: int = 64 << 10, **kwargs: Any) -> None:
        self._client, self._key = fs.locate(path)
        try:
            answer = self._client.call("get_object", Key=self._key, Range=f"bytes=-{tail_bytes}")
        except InvalidRangeError:
            answer = self._client.call("get_object", Key=self._key)
        self._tail = answer["Body"]
        size = int(answer.get("ContentRange", "").rpartition("/")[2] or len(self._tail))
        self.details = _file(path, size, answer["ETag"])
        super().__init__(fs, path, **kwargs | {"size": size})

    def _fetch_range(self, start: int, end: int) -> bytes:
        end, tail_start = min(end, self.size), self.size - len(self._tail)
        if start >= end:
            return b""
        if start >= tail_start:
            return self._tail[start - tail_start : end - tail_start]
        span = f"bytes={start}-{end - 1}"
        return self._client.call("get_object", Key=self._key, Range=span, IfMatch=self.details["ETag"])[
            "Body"
        ]


def _file(name: str, size: int, etag: str) -> Info:
    # Some servers quote an ETag in a header and not in a listing.
    return {"name": name, "size": size, "type": "file", "ETag": '"' + etag.strip('"') + '"'}


def _folder(name: str) -> Info:
    return {"name": name.rstrip("/"), "size": 0, "type": "directory"}
