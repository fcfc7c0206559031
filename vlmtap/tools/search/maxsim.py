"""Exact search of a `[rows, width]` tap by MaxSim, straight from the stored bytes.

A query's MaxSim with an id is the sum, over the query's rows, of the largest dot product with any of the
id's rows. Each thread holds one Parquet page at a time, and scores it while it is in the CPU's cache.
"""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import torch

from vlmtap.errors import UsageError
from vlmtap.store.format.packing import row_dtype
from vlmtap.store.format.shards import open_shard
from vlmtap.store.format.token_row_group import StoredRun, TokenRowGroup
from vlmtap.store.read.scan import ColumnScan
from vlmtap.taps.compact import Packed, unpack
from vlmtap.tools.search.ranking import Hit, Ranking
from vlmtap.types.record import Column

_QUERY_ROWS = 512
"""How many of the queries' rows are multiplied at once, which bounds the size of the product."""
_SIGNS = unpack(Packed(np.arange(256, dtype=np.uint8)[:, None]), "bits", 8)
"""The eight signs that each byte of `+bits` stands for."""


def best_by_maxsim(scan: ColumnScan, queries: Sequence[np.ndarray], count: int) -> list[list[Hit]]:
    """Return the `count` ids with the highest MaxSim for each `[rows, width]` query, in one pass."""
    if not all(len(query) and np.isfinite(query).all() for query in queries):
        raise UsageError(f"a query's {scan.column.name} is empty or not finite, so nothing is near it")
    search = _Search(scan, queries, count)
    threads = torch.get_num_threads()
    # With few shards, the threads share the row groups of each.
    strides = -(-threads // max(len(scan.shards), 1))
    parts = [(shard, slice(first, None, strides)) for shard, first in product(scan.shards, range(strides))]
    # Each thread multiplies alone, so that none of them waits while another reads.
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
    try:
        list(pool.map(lambda part: search.score_groups(*part), parts))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
    return search.ranking.hits


class _Search:
    def __init__(self, scan: ColumnScan, queries: Sequence[np.ndarray], count: int) -> None:
        self.ranking, self._lock = Ranking(len(queries), count), threading.Lock()
        self._scan = scan
        self._blocks = torch.from_numpy(np.concatenate(queries, dtype=np.float32)).split(_QUERY_ROWS)
        self._query_starts = _starts(np.array([len(query) for query in queries]))

    def score_groups(self, shard: str, groups: slice) -> None:
        scan, skip = self._scan, self._scan.shards[shard]
        with open_shard(scan.location, scan.manifest, shard) as file:
            for number in range(file.num_row_groups)[groups]:
                group = TokenRowGroup(file, number, scan.column, ())
                if runs := [run for run in map(self._maxima, group.stored_runs()) if run is not None]:
                    ids, maxima = (np.concatenate(arrays, axis=-1) for arrays in zip(*runs, strict=True))
                    scores = np.add.reduceat(maxima, self._query_starts, dtype=np.float64)
                    kept = [row_id not in skip for row_id in ids]
                    with self._lock:
                        self.ranking.add(ids[kept], scores[:, kept])

    def _maxima(self, run: StoredRun) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the ids that have rows, and each one's largest product with each of the queries' rows."""
        if not run.data:
            return None
        rows, scales = _factors(run.data, self._scan.column)
        has_rows = run.counts.nonzero()
        starts, maxima = _starts(run.counts[has_rows]), []
        for block in self._blocks:
            products = torch.nn.functional.linear(block, rows)
            if scales is not None:
                products *= scales
            maxima.append(np.maximum.reduceat(products.numpy(), starts, axis=1))
        return run.ids[has_rows], np.concatenate(maxima)


def _factors(data: memoryview, column: Column) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return stored rows as float32 `[rows, width]`. An int8 row's scale is left to apply to its products."""
    rows = np.frombuffer(bytearray(data) if data.readonly else data, row_dtype(column))
    if column.compact == "int8":
        return torch.from_numpy(rows["codes"]).float(), torch.from_numpy(rows["scale"].copy())
    if column.compact == "bits":
        return torch.from_numpy(_SIGNS.take(rows, axis=0)).flatten(1)[:, : column.width], None
    if column.dtype == "float32":  # Even a cast that does nothing hands the GIL to another thread.
        return torch.from_numpy(rows), None
    return torch.from_numpy(rows).view(getattr(torch, column.dtype)).float(), None


def _starts(counts: np.ndarray) -> np.ndarray:
    return counts.cumsum() - counts
