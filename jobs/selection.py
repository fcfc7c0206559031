"""Picks out of a corpus the rows whose ids a query found.

The ids go into Ray's object store as sorted 16-byte keys, and each block of the corpus looks its own up.
Unlike a join, this never shuffles the rows, which may hold whole images.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import ray
from ray.data import Dataset
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from vlmtap.jobs.listing import CorpusListing
from vlmtap.store.format.row_digest import DIGEST_LENGTH
from vlmtap.store.format.scratch import ScratchDatabase

KEYS_PER_PART = 1 << 18
"""The keys are split into parts of this size, and the driver holds one part at a time."""

_KEY = np.dtype("S16")
_DIGEST = np.dtype(f"V{DIGEST_LENGTH // 2}")
DIGEST = "stored_digest"


@dataclass(frozen=True)
class RowSelection:
    listing: CorpusListing
    count: int
    parts: list[ray.ObjectRef] | None
    """Each part holds sorted keys, and their digests or None. If this is None, every row is selected."""

    def rows(self) -> Dataset:
        if self.parts is None:
            return self.listing.rows
        pick = partial(_pick, parts=self.parts)
        rows = self.listing.rows.map_batches(pick, batch_format="pyarrow", batch_size=None)
        return rows.limit(self.count) if self.listing.has_more else rows


def select_rows(
    listing: CorpusListing, scratch: ScratchDatabase, table: str, with_digests: bool = False
) -> RowSelection:
    """Selects the rows whose ids are in `table`, which must be distinct ids of the listing.

    With `with_digests`, the table's column `digest` is added to the rows as `DIGEST`.
    """
    count = scratch.count(table)
    if count == listing.count and not listing.has_more and not with_digests:
        return RowSelection(listing, count, None)
    digest = f", unhex(rpad(digest, {DIGEST_LENGTH}, '0')) AS digest" if with_digests else ""
    query = f"SELECT unhex(left(sha256(id), {2 * _KEY.itemsize})) AS key{digest} FROM {table} ORDER BY key"
    # A part cannot be made again, so it stays on the driver's node.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    parts = []
    for part in scratch.query(query, KEYS_PER_PART):
        parts.append(_as_part.options(scheduling_strategy=here).remote(part))
        ray.wait(parts[-1:], fetch_local=False)
    return RowSelection(listing, count, parts)


@ray.remote(num_cpus=0)
def _as_part(part: pa.Table) -> tuple[np.ndarray, np.ndarray | None]:
    """Converts a part to NumPy. It is a task, because memory that the driver writes stays mapped in it."""
    digests = _as_array(part["digest"], _DIGEST) if "digest" in part.column_names else None
    return _as_array(part["key"], _KEY), digests


def _as_array(column: pa.ChunkedArray, dtype: np.dtype) -> np.ndarray:
    values = column.combine_chunks().cast(pa.binary(dtype.itemsize))
    return np.frombuffer(values.buffers()[1], dtype, len(values), values.offset * dtype.itemsize)


def _pick(block: pa.Table, parts: list[ray.ObjectRef]) -> Iterator[pa.Table]:
    ids = block["id"].to_pylist()
    keys = np.array([hashlib.sha256(name.encode()).digest()[: _KEY.itemsize] for name in ids], _KEY)
    found, digests = np.zeros(len(keys), bool), None
    for sorted_keys, stored in ray.get(parts):
        mine = np.flatnonzero((keys >= sorted_keys[0]) & (keys <= sorted_keys[-1]))
        places = np.searchsorted(sorted_keys, keys[mine])
        found[mine] = sorted_keys[places] == keys[mine]
        if stored is not None:
            digests = np.zeros(len(keys), _DIGEST) if digests is None else digests
            digests[mine] = stored[places]
    if digests is not None:
        block = block.append_column(DIGEST, pa.array([one.hex() for one in digests.tolist()], pa.string()))
    if found.any():
        yield block.filter(found)
