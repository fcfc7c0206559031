"""Parses a store's path or URL, and opens its `Location`."""

import os
import re
from pathlib import Path

from vlmtap.errors import UsageError
from vlmtap.io.locations import absolute
from vlmtap.io.s3.identity import split_bucket
from vlmtap.store.backends.base import Location
from vlmtap.store.backends.folder import Folder

LONG_RETRY_SECONDS = 120.0
"""For work in progress, which should survive a short outage of the server."""
SHORT_RETRY_SECONDS = 2.0
"""For the first request, where a failure to connect more likely means a wrong address."""

_OTHER_SERVICES = {
    **dict.fromkeys(("gs", "gcs"), "Google Cloud Storage"),
    **dict.fromkeys(("az", "abfs", "abfss", "adl", "wasb", "wasbs"), "Azure"),
    "hf": "the Hugging Face Hub",
}


def absolute_url(url: str | os.PathLike[str]) -> str:
    """Normalise an address to an absolute path or `s3://bucket/prefix`, so that any process can use it."""
    text = os.fspath(url)
    if not text:
        raise UsageError("the store's address is empty; name a folder or s3://bucket/prefix")
    if not (found := re.match(r"([A-Za-z][A-Za-z0-9+.-]*)://|s3:/", text)):
        return absolute(text)
    scheme, rest = (found[1] or "").lower(), text[found.end() :]
    if scheme == "file":
        return absolute_url(rest)
    if scheme == "s3":
        bucket, _, prefix = rest.partition("/")
        if not re.fullmatch(r"[\w.-]+", split_bucket(bucket)[1], re.ASCII):
            raise UsageError(f"{text!r} names no bucket; write it as s3://bucket/prefix")
        return f"s3://{bucket}/{prefix.strip('/')}".rstrip("/")
    if scheme in _OTHER_SERVICES:
        raise UsageError(
            f"a store cannot be on {_OTHER_SERVICES[scheme]} ({scheme}://); "
            "give a folder or s3://bucket/prefix, and copy the finished store to or from there"
        )
    # The message omits the rest of the URL, which may hold a password or a signature.
    raise UsageError(f"a store's address cannot start with {found[0]}; give a folder or s3://bucket/prefix")


def open_location(url: str | os.PathLike[str], retry_seconds: float = LONG_RETRY_SECONDS) -> Location:
    """A folder or `s3://bucket/prefix`. Each call to S3 is retried for `retry_seconds` seconds."""
    url = absolute_url(url)
    if not url.startswith("s3://"):
        return Folder(Path(url))
    from vlmtap.store.backends.s3 import S3Prefix  # importing boto3 is slow

    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    return S3Prefix(bucket, prefix, retry_seconds)
