"""Stored rows whose text or image is no longer the corpus's. No image is fetched to find them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

from vlmtap.corpus.fetch import known_size, needs_request
from vlmtap.jobs.digests import differs, row_digest
from vlmtap.jobs.keys import among, keys_of, part_of

_SIZE_THREADS = 32


def mark_changed(rows: pa.Table, stored: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Which of the corpus's rows differ. `stored` has each part's sorted keys, and their digests."""
    keys = keys_of(rows["id"].to_pylist())
    owners = part_of(keys, len(stored))
    old = np.full(len(rows), b"", object)
    for part, (sorted_keys, digests) in enumerate(stored):
        mine = np.flatnonzero(owners == part)
        found = mine[among(keys[mine], sorted_keys)]
        old[found] = [digest.tobytes() for digest in digests[np.searchsorted(sorted_keys, keys[found])]]
    # A row that cannot be read now gives nothing to compare.
    comparable = (old != b"") & rows["error"].is_null().to_numpy()
    content = rows.select(["images", "prompt", "messages", "answer"]).filter(comparable).to_pylist()
    changed = np.zeros(len(rows), bool)
    changed[comparable] = [
        differs(was.hex(), now) for was, now in zip(old[comparable], _digests(content), strict=True)
    ]
    return changed


def _digests(rows: list[dict[str, Any]]) -> list[str]:
    def digest(row: dict[str, Any]) -> str:
        return row_digest(row, [known_size(blob) for blob in row["images"]])

    if not any(needs_request(blob) for row in rows for blob in row["images"]):
        return list(map(digest, rows))
    with ThreadPoolExecutor(_SIZE_THREADS) as threads:
        return list(threads.map(digest, rows))
