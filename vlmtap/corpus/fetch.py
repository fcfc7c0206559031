"""Fetching a blob's bytes from a file, an archive, S3 or a URL."""

import os
from contextlib import suppress
from typing import Any

from vlmtap.corpus import files, s3
from vlmtap.corpus.archives import read_zip_member
from vlmtap.corpus.schema import Blob
from vlmtap.errors import TooLargeError, UsageError
from vlmtap.io.download import download
from vlmtap.store.location import RefusedError

MAX_FILE_BYTES = 256 << 20


def fetch(blob: Blob) -> bytes:
    """The blob's bytes, or a `VlmtapError` with the cause."""
    if "data" in blob:
        return blob["data"]
    location = os.fsdecode(blob["location"])
    if files.is_url(location):
        return download(location)
    if "://" in location and not files.is_s3(location):
        raise UsageError(f"cannot read {location}; use a path, or an s3, http or https URL")
    limit = MAX_FILE_BYTES + 1
    if "zip_crc" in blob:
        data = read_zip_member(location, blob["offset"], blob["size"], blob["zip_crc"], limit)
    else:
        data = files.read_range(location, blob.get("offset", 0), min(blob.get("size", limit), limit))
        if len(data) < min(blob.get("size", 0), limit):
            raise UsageError(f"{location} ends in the middle of this sample")
    if len(data) > MAX_FILE_BYTES:
        raise TooLargeError(f"the file in {location} is larger than {MAX_FILE_BYTES:,} bytes")
    return data


def known_size(blob: dict[str, Any]) -> int | None:
    """The length of what `fetch` would give, without fetching it. None for a URL, or a file out of reach."""
    if blob["data"] is not None:
        return len(blob["data"])
    if blob["file_size"] is not None:
        return blob["file_size"]
    location = os.fsdecode(blob["location"])
    if files.is_s3(location):
        with suppress(RefusedError):
            return s3.size_of(location)
    elif "://" not in location:
        with suppress(OSError, ValueError):
            return os.path.getsize(location)
    return None


def needs_request(blob: dict[str, Any]) -> bool:
    """Whether `known_size` has to ask a server."""
    return blob["file_size"] is None and (blob["location"] or b"").startswith(b"s3://")
