"""Exact nearest-neighbour search of a `[width]` tap by cosine, with one row group in memory at a time."""

import numpy as np

from vlmtap.errors import UsageError
from vlmtap.store.read.scan import ColumnScan
from vlmtap.tools.search.ranking import Hit, Ranking


def nearest(
    scan: ColumnScan, queries: np.ndarray, count: int, indices: np.ndarray | None = None
) -> list[list[Hit]]:
    """Return the `count` nearest rows to each of the `[queries, width]` vectors, in one pass.

    Zero or non-finite rows are skipped. For a top-k tap, rows are sparse vectors, and `indices` are the
    columns of the queries' values.
    """
    queries = queries.astype(np.float64)
    lengths = np.linalg.norm(queries, axis=1, keepdims=True)
    if not ((lengths > 0) & (lengths < np.inf)).all():
        raise UsageError(f"a query's {scan.column.name} is zero or not finite, so nothing is near it")
    queries /= lengths
    ranking = Ranking(len(queries), count)
    for rows in scan:
        vectors = rows["features"].astype(np.float64)
        with np.errstate(invalid="ignore"):
            if indices is None:
                products = queries @ vectors.T
            else:
                pairs = zip(queries, indices, strict=True)
                products = np.stack([_sparse_products(*query, vectors, rows["indices"]) for query in pairs])
            cosines = products / np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
        # A matrix product's last bits depend on where a row lies. Rounding lets equal rows tie.
        ranking.add(rows["ids"], cosines.astype(np.float32))
    return ranking.hits


def _sparse_products(
    query: np.ndarray, query_indices: np.ndarray, vectors: np.ndarray, indices: np.ndarray
) -> np.ndarray:
    dense = np.append(np.bincount(query_indices, query), 0)  # The last stands for every later column.
    return np.einsum("ij,ij->i", vectors, dense.take(indices, mode="clip"))
