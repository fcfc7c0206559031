"""Computes the digest of a corpus's row without fetching its images.

A store keeps the digest, so that a later run can tell whether the row has changed.
"""

import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from typing import Any

import blake3
import pyarrow as pa

from vlmtap.errors import VlmtapError
from vlmtap.io.credentials import without_credentials
from vlmtap.io.locations import is_url, stat
from vlmtap.store.format.row_digest import UNKNOWN, RowDigest, hash_of, hash_of_labels
from vlmtap.types.record import Failure
from vlmtap.types.request import Request

Loader = Callable[[pa.Table], tuple[Sequence[Request], Sequence[Failure]]]

_THREADS = 32
_CLIP_BOUNDS = ("start", "end")

_FileStatus = tuple[int | None, str | None]
"""A file's size, and its modification time or ETag."""


def load_with_digests(load: Loader, rows: pa.Table) -> tuple[list[Request], Sequence[Failure]]:
    """Loads the rows as requests that carry their digests.

    The digests are computed first, so that a file that is edited in between looks changed to the next run.
    """
    readable = rows.filter(rows["error"].is_null()).to_pylist()
    digests = {row["id"]: str(digest) for row, digest in zip(readable, row_digests(readable), strict=True)}
    requests, failures = load(rows)
    return [replace(request, digest=digests[request.id]) for request in requests], failures


def row_digests(rows: Sequence[dict[str, Any]]) -> list[RowDigest]:
    """Returns a digest for each row, without `content` and `pixels`, which a preparer fills in later."""
    status = cache(_status)  # Many rows may lie in one archive, or ask about one image.
    unlisted = {blob["location"] for row in rows for blob in row["images"] if _needs_status(blob)}
    if remote := [location for location in unlisted if b"://" in location]:
        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(status, remote))
    return [_row_digest(row, status) for row in rows]


def _row_digest(row: dict[str, Any], status: Callable[[bytes], _FileStatus]) -> RowDigest:
    blobs = row["images"]
    turns = None if row["messages"] is None else json.loads(row["messages"])
    text = [row["prompt"], turns, row["answer"], len(blobs)]
    if clip := {name: row[name] for name in _CLIP_BOUNDS if row.get(name) is not None}:
        text.append(clip)
    if any(pages := [blob.get("page") for blob in blobs]):
        text.append({"pages": pages})
    statuses = [status(blob["location"]) if _needs_status(blob) else _listed_status(blob) for blob in blobs]
    sizes = [blob["file_size"] or size for blob, (size, _) in zip(blobs, statuses, strict=True)]
    versions = [_version(blob, *known) for blob, known in zip(blobs, statuses, strict=True)]
    return RowDigest(
        text=hash_of(text),
        sizes=_hash_if_known(sizes),
        names=_hash_if_known([_file_name(blob) for blob in blobs]),
        labels=hash_of_labels(row.get("meta")),
        versions=_hash_if_known(versions),
    )


def _hash_if_known(values: Sequence[object]) -> str:
    return UNKNOWN if None in values else hash_of(values)


def _needs_status(blob: dict[str, Any]) -> bool:
    listed = blob["file_size"] is not None and blob["version"] is not None
    return blob["data"] is None and not listed and not is_url(os.fsdecode(blob["location"]))


def _status(location: bytes) -> _FileStatus:
    try:
        found = stat(os.fsdecode(location))
    except VlmtapError:  # The file is then fetched, and that reports the cause.
        return None, None
    return (found.size, found.version) if found else (None, None)


def _listed_status(blob: dict[str, Any]) -> _FileStatus:
    if blob.get("file_digest"):  # A page that was cut from its file goes by that file.
        return blob["file_size"], blob["file_digest"]
    if blob["data"] is not None:
        return len(blob["data"]), blake3.blake3(blob["data"]).hexdigest()
    if is_url(os.fsdecode(blob["location"])):
        return blob["file_size"], ""  # The URL itself stands for its content.
    return blob["file_size"], blob["version"]


def _version(blob: dict[str, Any], size: int | None, version: str | None) -> list[object] | None:
    """Identifies a file's content. Its path counts, because two files can share a size and a time."""
    if version is None:
        return None
    place = None if blob["data"] is not None else without_credentials(os.fsdecode(blob["location"]))
    return [place, blob["offset"], size, version, blob["dtype"], blob["shape"], blob["grid"]]


def _file_name(blob: dict[str, Any]) -> str | None:
    """Returns the file's name without its folder or a URL's query, which change when a corpus moves."""
    if blob["location"] is None or blob["offset"] is not None:
        return None
    location = os.fsdecode(blob["location"])
    return (location.partition("?")[0] if is_url(location) else location).rpartition("/")[2]
