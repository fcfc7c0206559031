"""`+mergeK`: clusters a tap's rows and averages each cluster, as ColPali's token pooling does."""

import numpy as np

MOST_MERGED_ROWS = 8192
"""Clustering holds the distance of every pair of rows, which is about 1 GB at this size."""

_ROUNDING = 1e-12


def merged_count(rows: int, factor: int) -> int:
    """The most rows that merging leaves. Rows that are equal can leave fewer."""
    return max(rows // factor, min(rows, 1))


def merging_bytes(rows: int) -> int:
    """The memory that clustering this many rows takes."""
    return 16 * rows**2


def merge_rows(rows: np.ndarray, factor: int) -> tuple[np.ndarray, np.ndarray]:
    """Merge `[rows, width]`, which must not be empty.

    Returns the clusters' means as float32 rows of length 1 and, for each, the index of the member that is
    nearest to it. The clusters are in the order of those indices.
    """
    rows = rows.astype(np.float64)
    labels = _cluster(rows, merged_count(len(rows), factor))
    order = labels.argsort(kind="stable")
    starts = np.flatnonzero(np.diff(labels[order], prepend=-1))
    sizes = np.diff(starts, append=len(rows))
    means = np.add.reduceat(rows[order], starts) / sizes[:, None]
    distances = np.linalg.norm(rows[order] - means.repeat(sizes, 0), axis=1)
    # The two members of a pair are equally near, so rounding must not choose between them.
    limits = np.minimum.reduceat(distances, starts) * (1 + 1e-6) + _ROUNDING
    nearest = np.minimum.reduceat(np.where(distances <= limits.repeat(sizes), order, len(rows)), starts)
    means /= np.linalg.norm(means, axis=1, keepdims=True).clip(min=_ROUNDING)
    return means[nearest.argsort()].astype(np.float32), np.sort(nearest)


def _cluster(rows: np.ndarray, count: int) -> np.ndarray:
    """Label each row by Ward's method, describing a row by its dot products with all rows.

    SciPy would take cubic time to compare those descriptions, so their distances come from a matrix product.
    """
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.spatial.distance import squareform

    if count == 1:
        return np.zeros(len(rows), np.int32)
    centred = rows - rows.mean(0)  # This leaves the distances as they are, and loses fewer digits.
    squares = np.linalg.multi_dot([centred, rows.T, rows, centred.T])
    lengths = squares.diagonal().copy()
    squares *= -2
    squares += lengths
    squares += lengths[:, None]
    for row, length in zip(squares, lengths, strict=True):
        row[row < _ROUNDING * length] = 0  # Equal rows must be at a distance of exactly zero.
    distances = squareform(np.sqrt(squares, out=squares), checks=False)
    del squares
    return fcluster(linkage(distances, "ward"), count, "maxclust")
