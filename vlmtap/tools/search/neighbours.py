"""Exact nearest-neighbour search by cosine or MaxSim, with one row group in memory at a time."""

import heapq
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from vlmtap.errors import UsageError
from vlmtap.store.read.scan import ColumnScan


class Hit(NamedTuple):
    id: str
    cosine: float
    """The cosine similarity, or the MaxSim score for a per-token tap."""


def nearest(scan: ColumnScan, query: np.ndarray, count: int, indices: np.ndarray | None = None) -> list[Hit]:
    """Return the `count` nearest rows, with ties in order of id. Zero or non-finite rows are skipped.

    `query` is `[width]`. For a top-k tap, rows are sparse vectors, and `indices` are the query's columns.
    """
    query = query.astype(np.float64)
    if indices is not None:
        query = np.append(np.bincount(indices, query), 0)  # the last stands for every later column
    if not 0 < (length := np.linalg.norm(query)) < np.inf:
        raise UsageError(f"the query's {scan.column.name} is zero or not finite, so nothing is near it")
    best: list[Hit] = []
    for rows in scan:
        vectors = rows["features"]
        with np.errstate(invalid="ignore"):
            # Unlike a matrix product, einsum gives equal rows equal results wherever they lie.
            squares = np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64)
            weights = query / length if indices is None else query.take(rows["indices"], mode="clip") / length
            cosines = np.einsum("...j,...j->...", vectors, weights) / np.sqrt(squares)
        good = cosines >= (best[-1].cosine if len(best) == count else -np.inf)
        best += map(Hit, rows["ids"][good], cosines[good].tolist())
        best = heapq.nsmallest(count, best, key=lambda hit: (-hit.cosine, hit.id))
    return best


def best_by_maxsim(scan: ColumnScan, query: np.ndarray, count: int) -> list[Hit]:
    """Return the `count` ids with the highest MaxSim for a `[rows, width]` query.

    That is the sum, over the query's rows, of the largest dot product with any of the id's rows.
    """
    return heapq.nsmallest(count, _maxsims(scan, query), key=lambda hit: (-hit.cosine, hit.id))


def _maxsims(scan: ColumnScan, query: np.ndarray) -> Iterator[Hit]:
    def pieces() -> Iterator[tuple[str, np.ndarray]]:
        for rows in scan:
            ids = rows["ids"]
            if len(ids):
                starts = np.flatnonzero(np.append(True, ids[1:] != ids[:-1]))
                yield from zip(
                    ids[starts], np.maximum.reduceat(rows["features"] @ query.T, starts), strict=True
                )

    # An id's rows lie together, but may come in several pieces.
    for name, own in groupby(pieces(), lambda piece: piece[0]):
        yield Hit(name, float(np.max([largest for _, largest in own], axis=0).sum(dtype=np.float64)))
