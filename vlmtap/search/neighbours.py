"""An exact search by cosine, holding one row group at a time."""

import heapq
from typing import NamedTuple

import numpy as np

from vlmtap.errors import UsageError
from vlmtap.store.scan import Scan


class Hit(NamedTuple):
    id: str
    cosine: float


def nearest(scan: Scan, query: np.ndarray, count: int, indices: np.ndarray | None = None) -> list[Hit]:
    """The nearest first, and ties in order of id. A row that is zero or not finite has no cosine.

    A top-k tap's rows are sparse vectors, and `indices` are the query's columns.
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
