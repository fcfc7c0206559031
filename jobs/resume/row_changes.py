"""Compares stored rows with the corpus's current rows of the same ids, by their digests."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum
from typing import Any, NamedTuple

import pyarrow as pa

from vlmtap.actors.preprocess.files import fetch_media
from vlmtap.actors.preprocess.hashes import content_hash
from vlmtap.errors import RequestError
from vlmtap.jobs.digests import Loader, row_digests
from vlmtap.store.format.row_digest import UNKNOWN, RowDigest, differ, shortened

FETCH_THREADS = 16


class RowStatus(StrEnum):
    """How a stored row compares with the corpus's current row of the same id."""

    SAME = "same"
    UNCHECKED = "unchecked"
    """The row or its image cannot be read now, so the stored row is kept."""
    RELABELLED = "relabelled"
    """Only the corpus's own columns differ, so the features are still valid."""
    CHANGED = "changed"


class Comparison(NamedTuple):
    verdict: RowStatus
    moved: RowDigest | None = None
    """The row's current digest, if its images are unchanged but have a new location or version."""


def compare_rows(rows: pa.Table, stored: Sequence[RowDigest], load: Loader) -> list[Comparison]:
    """Compare each row with its stored digest.

    An image is fetched only if its location, modification time or ETag differs.
    """
    readable = {number: row for number, row in enumerate(rows.to_pylist()) if row["error"] is None}
    current = dict(zip(readable, row_digests(list(readable.values())), strict=True))
    in_doubt = [number for number, now in current.items() if _needs_content(stored[number], now)]
    with ThreadPoolExecutor(FETCH_THREADS) as threads:
        hashes = threads.map(lambda number: _content(rows.slice(number, 1), load), in_doubt)
        for number, content in zip(in_doubt, hashes, strict=True):
            current[number] = current[number]._replace(content=content)
    return [
        _compare(was, current[number]) if number in current else Comparison(RowStatus.UNCHECKED)
        for number, was in enumerate(stored)
    ]


def _compare(was: RowDigest, now: RowDigest) -> Comparison:
    has_moved = _agree(was.content, now.content) and now.versions != UNKNOWN
    return Comparison(_verdict(was, now), now if has_moved else None)


def _needs_content(was: RowDigest, now: RowDigest) -> bool:
    if differ(was.text, now.text) or differ(was.sizes, now.sizes):
        return False
    return was.content != UNKNOWN and not _agree(was.versions, now.versions)


def fetch_images(row: pa.Table, load: Loader) -> list[Any] | None:
    """One row's images as an engine's preparer fetches them, or None if they cannot be read."""
    requests, _ = load(row)
    try:
        return [fetch_media(image) for image in requests[0].images] if requests else None
    except RequestError:
        return None


def _content(row: pa.Table, load: Loader) -> str:
    images = fetch_images(row, load)
    return UNKNOWN if images is None else shortened(content_hash(images))


def _verdict(was: RowDigest, now: RowDigest) -> RowStatus:
    if differ(was.text, now.text) or differ(was.sizes, now.sizes) or differ(was.content, now.content):
        return RowStatus.CHANGED
    relabelled = differ(was.labels, now.labels)
    if _agree(was.versions, now.versions) or _agree(was.content, now.content):
        return RowStatus.RELABELLED if relabelled else RowStatus.SAME
    if was.content == UNKNOWN:
        return _verdict_without_content(was, now)
    # The images cannot be fetched. Those that are merely gone need no new features.
    if differ(was.versions, now.versions) or differ(was.names, now.names):
        return RowStatus.CHANGED
    return RowStatus.RELABELLED if relabelled else RowStatus.UNCHECKED


def _verdict_without_content(was: RowDigest, now: RowDigest) -> RowStatus:
    """Compare a row of an older store, whose digest has no hash of the images."""
    relabelled = differ(was.labels, now.labels)
    if _agree(was.sizes, now.sizes):
        return RowStatus.RELABELLED if relabelled else RowStatus.SAME
    # Nothing shows that the images are the same, so other labels may be those of another image.
    if relabelled or differ(was.names, now.names):
        return RowStatus.CHANGED
    return RowStatus.UNCHECKED if now.versions == UNKNOWN else RowStatus.SAME


def _agree(stored: str, current: str) -> bool:
    return stored == current != UNKNOWN
