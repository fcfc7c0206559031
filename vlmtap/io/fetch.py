"""Fetches the bytes that a corpus's row refers to: a file, an archive's member, an object or a URL."""

import os
import struct
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

from vlmtap.errors import TooLargeError, UsageError
from vlmtap.io.download import download
from vlmtap.io.locations import is_url, read_range

MAX_FILE_BYTES = 256 << 20

_ZIP_HEADER = struct.Struct("<8xH16xHH")
"""The compression method, and the lengths of the name and the extra field that follow the header."""


def fetch(blob: Mapping[str, Any]) -> bytes:
    """The bytes of a corpus's `Blob`, or a `VlmtapError` with the cause."""
    if "data" in blob:
        return blob["data"]
    location = os.fsdecode(blob["location"])
    if is_url(location):
        return download(location)
    limit = MAX_FILE_BYTES + 1
    if "zip_crc" in blob:
        data = _read_zip_member(location, blob["offset"], blob["size"], blob["zip_crc"], limit)
    else:
        data = read_range(location, blob.get("offset", 0), min(blob.get("size", limit), limit))
        if len(data) < min(blob.get("size", 0), limit):
            raise UsageError(f"{location} ends in the middle of this sample")
    if len(data) > MAX_FILE_BYTES:
        raise TooLargeError(f"the file in {location} is larger than {MAX_FILE_BYTES:,} bytes")
    return data


def _read_zip_member(location: str, offset: int, size: int, crc: int, limit: int) -> bytes:
    """Read up to `limit` bytes of a member. `zipfile` would read the whole directory for each image."""
    try:
        method, name_size, extra_size = _ZIP_HEADER.unpack(read_range(location, offset, _ZIP_HEADER.size))
        data = read_range(location, offset + _ZIP_HEADER.size + name_size + extra_size, min(size, limit))
        if method == zipfile.ZIP_DEFLATED:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, limit)
    except (struct.error, zlib.error) as error:
        raise UsageError(f"a member of {location} is damaged: {error}") from None
    if len(data) < limit and zlib.crc32(data) != crc:
        raise UsageError(f"a member of {location} is damaged: its checksum is wrong")
    return data
