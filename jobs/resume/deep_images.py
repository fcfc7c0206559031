"""Refuses to resume a store in which an earlier release scaled an image of over 8 bits wrongly.

A store's settings cannot show whether it has such a row, so its images are read.
"""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa

from vlmtap.errors import UsageError
from vlmtap.io.images import depth_changes_pixels
from vlmtap.io.locations import is_url
from vlmtap.jobs.digests import Loader
from vlmtap.jobs.resume.row_changes import FETCH_THREADS, fetch_images
from vlmtap.store.format.row_digest import UNKNOWN, RowDigest

_EIGHT_BIT_NAMES = (".jpg", ".jpeg", ".webp", ".gif", ".bmp")
_DEEP_NAMES = (".png", ".tif", ".tiff", ".pgm", ".jp2", ".avif", ".heic", ".heif")
_JPEG = b"\xff\xd8"


def refuse_rescaled_images(rows: pa.Table, stored: Sequence[RowDigest], load: Loader) -> None:
    """Raise UsageError if one of `rows` was scaled wrongly. `stored` has each row's stored digest.

    Only rows with no content hash can be affected, since the releases that scale correctly record one.
    """
    old = rows.filter(pa.array([digest.content == UNKNOWN for digest in stored], pa.bool_()))
    may_be_deep = [any(map(_may_be_deep, blobs or ())) for blobs in old["images"].to_pylist()]
    suspects = old.filter(pa.array(may_be_deep, pa.bool_()))

    def was_rescaled(number: int) -> bool:
        images = fetch_images(suspects.slice(number, 1), load) or ()
        return any(isinstance(image, bytes) and depth_changes_pixels(image) for image in images)

    with ThreadPoolExecutor(FETCH_THREADS) as threads:
        rescaled = suspects["id"].filter(
            pa.array(threads.map(was_rescaled, range(len(suspects))), pa.bool_())
        )
    if len(rescaled):
        raise UsageError(
            f"the store cannot be continued: its row {rescaled[0].as_py()!r} is an image of more than "
            "8 bits, which the release that made the store scaled wrongly; use another output"
        )


def _may_be_deep(blob: dict[str, Any]) -> bool:
    if blob["embeddings"] is not None:
        return False
    if blob["data"] is not None:
        return blob["dtype"] not in ("uint8", "|u1") and not blob["data"].startswith(_JPEG)
    location = os.fsdecode(blob["location"]).lower()
    if is_url(location):  # Downloading a whole web corpus again would take as long as the job.
        return location.partition("?")[0].endswith(_DEEP_NAMES)
    return not location.endswith(_EIGHT_BIT_NAMES)
