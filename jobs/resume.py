"""Which rows of a corpus are not stored yet.

Ids become 16-byte keys in Ray tasks and stay in the object store; the driver sees only counts. Unlike a
join, this never shuffles the rows, which may hold whole images.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import ray
from ray.data import Dataset

from vlmtap.errors import UsageError
from vlmtap.jobs.execution import configured
from vlmtap.store import read_shard_ids

KEYS_PER_PART = 8_000_000
"""Keys are compared in parts of about this many, which bounds the memory of one task."""

_KEY = np.dtype("S16")
_SHARDS_PER_TASK = 256


@dataclass(frozen=True)
class Backlog:
    rows: int
    """Rows of the corpus, within the limit."""
    pending: int
    """Those of them that are not stored."""
    in_store: int
    """Distinct ids in the store, from this corpus or not."""
    pending_keys: list[ray.ObjectRef]
    limited: bool

    def select(self, rows: Dataset) -> Dataset:
        """The pending rows of the corpus."""
        if self.pending == self.rows and not self.limited:
            return rows
        rows = _having_keys(rows, self.pending_keys)
        return rows.limit(self.pending) if self.limited else rows


def find_backlog(ids: Dataset, limit: int | None, url: str, shards: Sequence[str]) -> Backlog:
    """Compare the corpus's first `limit` ids with those in `shards`. Refuses an id that appears twice."""
    stored = [
        _stored_keys.remote(url, shards[start : start + _SHARDS_PER_TASK])
        for start in range(0, len(shards), _SHARDS_PER_TASK)
    ]
    ids = first_rows(ids, limit)
    keys = ids.map_batches(_key_table, batch_format="pyarrow", batch_size=None).materialize()
    rows, blocks = keys.count(), keys.to_arrow_refs()
    parts = min(256, max(1, math.ceil(rows / KEYS_PER_PART)))
    results = [_compare.remote(blocks, stored, part, parts) for part in range(parts)]
    pending, in_store, repeated = zip(*ray.get([counts for _, counts in results]), strict=True)
    for keys_twice in repeated:
        if len(keys_twice):
            name = _having_keys(ids, [ray.put(keys_twice)]).take(1)[0]["id"]
            raise UsageError(
                f"the id {name!r} appears more than once; make the ids unique, "
                "name another column with --id-column, or use --number-rows"
            )
    return Backlog(rows, sum(pending), sum(in_store), [keys for keys, _ in results], limit is not None)


def first_rows(rows: Dataset, limit: int | None) -> Dataset:
    """The same rows on every run, whichever read task finishes first."""
    return configured(rows) if limit is None else configured(rows, ordered=True).limit(limit)


def _having_keys(rows: Dataset, parts: list[ray.ObjectRef]) -> Dataset:
    def keep_pending(table: pa.Table) -> pa.Table:
        keys = _keys(table["id"].to_pylist())
        owners = _part_of(keys, len(parts))
        keep = np.zeros(len(keys), bool)
        for part, wanted in enumerate(ray.get(parts)):
            keep[owners == part] = _among(keys[owners == part], wanted)
        return table.filter(keep)

    return rows.map_batches(keep_pending, batch_format="pyarrow", batch_size=None)


@ray.remote
def _stored_keys(url: str, shards: Sequence[str]) -> np.ndarray:
    with ThreadPoolExecutor(16) as threads:
        return np.concatenate(
            list(threads.map(lambda name: _keys(read_shard_ids(url, name).to_pylist()), shards))
        )


@ray.remote(num_returns=2)
def _compare(
    blocks: list[ray.ObjectRef], stored: list[ray.ObjectRef], part: int, parts: int
) -> tuple[np.ndarray, tuple[int, int, np.ndarray]]:
    """One part's sorted pending keys; then their count, the count of stored keys, and a repeated key."""

    def sorted_part(pieces: Iterable[np.ndarray]) -> np.ndarray:
        mine = [keys[_part_of(keys, parts) == part] for keys in pieces]
        return np.sort(np.concatenate([np.empty(0, _KEY), *mine]))

    chunks = (chunk for table in map(ray.get, blocks) if len(table) for chunk in table["key"].chunks)
    wanted = sorted_part(
        np.frombuffer(chunk.buffers()[1], _KEY, len(chunk), chunk.offset * _KEY.itemsize)
        for chunk in chunks
        if len(chunk)
    )
    done = sorted_part(map(ray.get, stored))
    pending = wanted[~_among(wanted, done)]
    return pending, (len(pending), len(done) - len(_repeats(done)), _repeats(wanted)[:1])


def _key_table(table: pa.Table) -> pa.Table:
    return pa.table({"key": pa.array(_digests(table["id"].to_pylist()), pa.binary(_KEY.itemsize))})


def _digests(ids: Iterable[str]) -> list[bytes]:
    return [hashlib.blake2b(name.encode(), digest_size=_KEY.itemsize).digest() for name in ids]


def _keys(ids: Iterable[str]) -> np.ndarray:
    return np.array(_digests(ids), _KEY)


def _part_of(keys: np.ndarray, parts: int) -> np.ndarray:
    return keys.view(np.uint8)[:: _KEY.itemsize].astype(np.int16) % parts


def _among(keys: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    if not len(sorted_keys):
        return np.zeros(len(keys), bool)
    return sorted_keys.take(np.searchsorted(sorted_keys, keys), mode="clip") == keys


def _repeats(sorted_keys: np.ndarray) -> np.ndarray:
    return sorted_keys[1:][sorted_keys[1:] == sorted_keys[:-1]]
