"""From what the user typed to a location."""

import os
import re
from pathlib import Path

from vlmtap.errors import UsageError
from vlmtap.store.folder import Folder
from vlmtap.store.location import Location
from vlmtap.store.s3_identity import split_bucket

PATIENT_SECONDS = 120.0
"""For work under way, which should outlast a pause of the server."""
HASTY_SECONDS = 2.0
"""For a first contact, where no answer more likely means a wrong address."""


def open_location(url: str | os.PathLike[str], patience: float = PATIENT_SECONDS) -> Location:
    """A folder or `s3://bucket/prefix`. Each call to S3 is retried for `patience` seconds."""
    text = os.fspath(url).removeprefix("file://")
    if text.startswith("s3://"):
        from vlmtap.store.s3 import S3Prefix  # importing boto3 is slow

        bucket, _, prefix = text.removeprefix("s3://").partition("/")
        if not re.fullmatch(r"[\w.-]+", split_bucket(bucket)[1], re.ASCII):
            raise UsageError(f"{text!r} names no bucket; write it as s3://bucket/prefix")
        return S3Prefix(bucket, prefix.strip("/"), patience)
    if not text or re.match(r"[A-Za-z][A-Za-z0-9+.-]*://|s3:/", text):
        raise UsageError(f"cannot use {text!r}; give a folder or s3://bucket/prefix")
    return Folder(Path(text).expanduser().absolute())
