"""Fetching a blob's bytes from a file, an archive, S3 or a URL."""

import os
import threading
import time
from contextlib import suppress
from typing import Any

import requests
import urllib3

from vlmtap.corpus import files, s3
from vlmtap.corpus.archives import read_zip_member
from vlmtap.corpus.schema import Blob
from vlmtap.errors import TooLargeError, UsageError, VlmtapError
from vlmtap.store.location import RefusedError

MAX_FILE_BYTES = 256 << 20
MAX_DOWNLOAD_BYTES = 64 << 20
SILENCE_SECONDS = 10.0
DOWNLOAD_SECONDS = 60.0
RETRY_WAITS = (0.5, 2.0)

_RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)
_thread = threading.local()


class _TransientError(VlmtapError):
    """A download failed, but might succeed if tried again."""


def fetch(blob: Blob) -> bytes:
    """The blob's bytes, or a `VlmtapError` with the cause."""
    if "data" in blob:
        return blob["data"]
    location = os.fsdecode(blob["location"])
    if files.is_url(location):
        return _download(location)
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


def _download(url: str) -> bytes:
    for wait in RETRY_WAITS:
        try:
            return _download_once(url)
        except _TransientError:
            time.sleep(wait)
    return _download_once(url)


def _download_once(url: str) -> bytes:
    if not hasattr(_thread, "session"):
        _thread.session = requests.Session()
        _thread.session.headers["User-Agent"] = "vlmtap"
    deadline = time.monotonic() + DOWNLOAD_SECONDS
    try:
        with _thread.session.get(url, stream=True, timeout=SILENCE_SECONDS) as response:
            if response.status_code != 200:
                kind = _TransientError if response.status_code in _RETRIED_STATUSES else UsageError
                raise kind(f"{url} answered {response.status_code} {response.reason}")
            data = bytearray()
            while chunk := response.raw.read1(1 << 18, decode_content=True):
                data += chunk
                if len(data) > MAX_DOWNLOAD_BYTES:
                    raise TooLargeError(f"{url} is larger than {MAX_DOWNLOAD_BYTES:,} bytes")
                if time.monotonic() > deadline:
                    raise UsageError(f"{url} took more than {DOWNLOAD_SECONDS:g} s")
            return bytes(data)
    except (requests.Timeout, urllib3.exceptions.ReadTimeoutError):
        raise _TransientError(f"{url} was silent for {SILENCE_SECONDS:g} s") from None
    except (ValueError, requests.TooManyRedirects) as error:
        raise UsageError(f"cannot download {url}: {error}") from None
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        raise _TransientError(f"cannot download {url}: {_root_cause(error)}") from None


def _root_cause(error: BaseException) -> BaseException:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error
