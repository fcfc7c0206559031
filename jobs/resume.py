"""Which rows of a corpus are not stored yet, and which have changed since they were.

Ids become 16-byte keys in Ray tasks and stay in the object store; the driver sees only counts. Unlike a
join, this never shuffles the rows, which may hold whole images.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
import pyarrow as pa
import ray
from ray.data import Dataset

from vlmtap.errors import UsageError
from vlmtap.jobs.changes import mark_changed
from vlmtap.jobs.digests import DIGEST_LENGTH
from vlmtap.jobs.execution import configured
from vlmtap.jobs.keys import KEY, among, among_parts, key_bytes, keys_of, part_of
from vlmtap.store import ShardTarget, WriteSession, open_location, read_shard_ids
from vlmtap.store.additions import read_additions
from vlmtap.store.footer import row_digests
from vlmtap.store.index import INDEX
from vlmtap.store.manifest import read_manifest
from vlmtap.store.scratch import read_each
from vlmtap.store.shards import open_shard, shard_ids
from vlmtap.store.writer import remove_rows

KEYS_PER_PART = 8_000_000
"""Keys are compared in parts of about this many, which bounds the memory of one task."""

_DIGEST = np.dtype(f"V{DIGEST_LENGTH // 2}")
_NO_DIGEST = np.zeros((), _DIGEST)
_SHARDS_PER_TASK = 64
_CHANGED_IDS_NAMED = 20

_Stored = tuple[np.ndarray, np.ndarray]
"""Keys, and the digest of each."""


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
    changed: int
    """Rows that are stored, but with another text or image than they have now."""
    changed_keys: list[ray.ObjectRef]
    first_changed: list[str]
    outside: int
    """Rows of the corpus that the store to add taps to does not have."""
    absent: int
    """Rows of that store that lack the taps, and that the corpus does not have."""

    def select(self, rows: Dataset) -> Dataset:
        """The pending rows of the corpus."""
        if self.pending == self.rows and not self.limited:
            return rows
        rows = _having_keys(rows, self.pending_keys)
        return rows.limit(self.pending) if self.limited else rows


def find_backlog(
    ids: Dataset,
    limit: int | None,
    url: str,
    shards: Sequence[str],
    content: Dataset | None = None,
    within: tuple[str, Sequence[str]] | None = None,
) -> Backlog:
    """Compare the corpus's first `limit` ids with those in `shards`. Refuses an id that appears twice.

    With `content`, the whole rows of `ids`, this also finds the changed ones. `within` is the URL and
    the shards of a store that taps are added to: only its unchanged rows can be pending.
    """
    stored, with_digest = _read_all(url, shards)
    allowed = None
    if within is not None:
        allowed, with_digest = _read_all(*within)
    digests = []
    if content is not None and with_digest:
        parts = _part_count(with_digest)
        ids, digests = (
            content,
            [_sort_digests.remote(allowed or stored, part, parts) for part in range(parts)],
        )
        ray.wait(digests, num_returns=parts, fetch_local=False)
    ids = first_rows(ids, limit)
    keys = ids.map_batches(_key_table, fn_args=[digests], batch_format="pyarrow", batch_size=None)
    keys = keys.materialize()
    rows, blocks = keys.count(), keys.to_arrow_refs()
    parts = _part_count(rows)
    results = [_compare.remote(blocks, stored, allowed, part, parts) for part in range(parts)]
    pending_keys, changed_keys, counts = map(list, zip(*results, strict=True))
    *totals, repeated = zip(*ray.get(counts), strict=True)
    pending, changed, in_store, outside, absent = map(sum, totals)
    for keys_twice in repeated:
        if len(keys_twice):
            name = _having_keys(ids, [ray.put(keys_twice)]).take(1)[0]["id"]
            raise UsageError(
                f"the id {name!r} appears more than once; make the ids unique, "
                "name another column with --id-column, or use --number-rows"
            )
    named = ray.get(_first_changed.remote(blocks)) if changed else []
    return Backlog(
        rows,
        pending,
        in_store,
        pending_keys,
        limit is not None,
        changed,
        changed_keys,
        named,
        outside,
        absent,
    )


def remove_changed(backlog: Backlog, target: ShardTarget, shards: Sequence[str]) -> None:
    """Take the changed rows out of the store, which makes them pending for this job or the next."""
    ray.get([_remove.remote(target, some, backlog.changed_keys) for some in _per_task(shards)])


def remove_added_taps(backlog: Backlog, store: ShardTarget) -> list[str]:
    """A pending row must not keep taps that were added to a forerunner. Names a tap of each addition."""
    additions = read_additions(store.url, store.manifest)
    for addition in additions:
        with WriteSession(addition.url, addition.manifest) as session:
            shares = _per_task(session.shards())
            if any(ray.get([_remove.remote(session.target, some, backlog.pending_keys) for some in shares])):
                session.target.location.delete(INDEX)  # or readers would report those rows as lost
    return [addition.manifest.columns[0].name for addition in additions]


def first_rows(rows: Dataset, limit: int | None) -> Dataset:
    """The same rows on every run, whichever read task finishes first."""
    return configured(rows) if limit is None else configured(rows, ordered=True).limit(limit)


def _read_all(url: str, shards: Sequence[str]) -> tuple[list[ray.ObjectRef], int]:
    readings = [_read_stored.remote(url, some) for some in _per_task(shards)]
    return [keys for keys, _ in readings], sum(ray.get([count for _, count in readings]))


def _per_task(shards: Sequence[str]) -> Iterator[Sequence[str]]:
    return (shards[start : start + _SHARDS_PER_TASK] for start in range(0, len(shards), _SHARDS_PER_TASK))


def _part_count(keys: int) -> int:
    return min(256, max(1, math.ceil(keys / KEYS_PER_PART)))


def _having_keys(rows: Dataset, parts: list[ray.ObjectRef]) -> Dataset:
    def keep_pending(table: pa.Table) -> pa.Table:
        return table.filter(among_parts(keys_of(table["id"].to_pylist()), ray.get(parts)))

    return rows.map_batches(keep_pending, batch_format="pyarrow", batch_size=None)


@ray.remote(num_returns=2)
def _read_stored(url: str, shards: Sequence[str]) -> tuple[_Stored, int]:
    """Also counts the rows that have a digest."""
    location = open_location(url)
    manifest = read_manifest(location)

    def read(name: str) -> _Stored:
        assert manifest is not None
        with open_shard(location, manifest, name) as shard:
            known = row_digests(shard)
            ids = list(known) if len(known) == shard.metadata.num_rows else shard_ids(shard).to_pylist()
        packed = bytes.fromhex("".join(known.get(row_id, "0" * DIGEST_LENGTH) for row_id in ids))
        return keys_of(ids), np.frombuffer(packed, _DIGEST)

    keys, digests = map(np.concatenate, zip(*read_each(read, shards), strict=True))
    return (keys, digests), int((digests != _NO_DIGEST).sum())


@ray.remote
def _sort_digests(stored: list[ray.ObjectRef], part: int, parts: int) -> _Stored:
    pieces = []
    for keys, digests in map(ray.get, stored):
        mine = (part_of(keys, parts) == part) & (digests != _NO_DIGEST)
        pieces.append((keys[mine], digests[mine]))
    keys, digests = map(np.concatenate, zip(*pieces, strict=True))
    order = np.argsort(keys)
    return keys[order], digests[order]


def _key_table(table: pa.Table, digests: list[ray.ObjectRef]) -> pa.Table:
    """Each row's key, and its id if it has changed."""
    ids = table["id"].to_pylist()
    changed = mark_changed(table, ray.get(digests)) if digests else np.zeros(len(ids), bool)
    keys = pa.array(key_bytes(ids), pa.binary(KEY.itemsize))
    return pa.table({"key": keys, "changed": pa.array(ids, pa.string(), mask=~changed)})


@ray.remote(num_returns=3)
def _compare(
    blocks: list[ray.ObjectRef],
    stored: list[ray.ObjectRef],
    allowed: list[ray.ObjectRef] | None,
    part: int,
    parts: int,
) -> tuple[np.ndarray, np.ndarray, tuple[int, int, int, int, int, np.ndarray]]:
    """One part's sorted pending and changed keys; then its share of the counts, and a repeated key."""

    def sorted_part(pieces: Iterable[np.ndarray]) -> np.ndarray:
        mine = [keys[part_of(keys, parts) == part] for keys in pieces]
        return np.sort(np.concatenate([np.empty(0, KEY), *mine]))

    def sorted_column(tables: Iterable[pa.Table]) -> np.ndarray:
        chunks = (chunk for table in tables for chunk in table["key"].chunks if len(chunk))
        return sorted_part(
            np.frombuffer(chunk.buffers()[1], KEY, len(chunk), chunk.offset * KEY.itemsize)
            for chunk in chunks
        )

    wanted = sorted_column(_tables(blocks))
    changed = sorted_column(table.drop_null() for table in _tables(blocks))
    done = sorted_part(keys for keys, _ in map(ray.get, stored))
    pending = wanted[~among(wanted, done)]
    outside = absent = 0
    if allowed is not None:
        rows = np.unique(sorted_part(keys for keys, _ in map(ray.get, allowed)))
        pending = pending[among(pending, rows) & ~among(pending, changed)]
        outside, absent = (
            int((~among(wanted, rows)).sum()),
            int((~among(rows, wanted) & ~among(rows, done)).sum()),
        )
    counts = len(pending), len(changed), len(done) - len(_repeats(done)), outside, absent
    return pending, changed, (*counts, _repeats(wanted)[:1])


@ray.remote
def _first_changed(blocks: list[ray.ObjectRef]) -> list[str]:
    first: list[str] = []
    for table in _tables(blocks):
        first = sorted(first + table["changed"].drop_null().to_pylist())[:_CHANGED_IDS_NAMED]
    return first


@ray.remote
def _remove(target: ShardTarget, shards: Sequence[str], keys: list[ray.ObjectRef]) -> bool:
    parts, removed = ray.get(keys), False
    for name in shards:
        ids = read_shard_ids(target.url, name).to_pylist()
        if unwanted := set(compress(ids, among_parts(keys_of(ids), parts))):
            remove_rows(target, name, unwanted)
            removed = True
    return removed


def _tables(blocks: list[ray.ObjectRef]) -> Iterator[pa.Table]:
    return (table for table in map(ray.get, blocks) if len(table))


def _repeats(sorted_keys: np.ndarray) -> np.ndarray:
    return sorted_keys[1:][sorted_keys[1:] == sorted_keys[:-1]]
