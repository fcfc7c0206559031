"""Keeps the best hits of many queries while a column's scores stream past."""

import heapq
from typing import NamedTuple

import numpy as np


class Hit(NamedTuple):
    id: str
    score: float
    """The cosine similarity, or the MaxSim score for a `[rows, width]` tap."""
    rerank: float | None = None
    """The reranker's score, if there was one."""

    @property
    def scores(self) -> tuple[float, ...]:
        return (self.score,) if self.rerank is None else (self.score, self.rerank)


class Ranking:
    """The `count` best hits so far for each query, best first, with ties in order of id."""

    def __init__(self, queries: int, count: int) -> None:
        self.hits: list[list[Hit]] = [[] for _ in range(queries)]
        self._count = count

    def add(self, ids: np.ndarray, scores: np.ndarray) -> None:
        """Consider `[queries, ids]` scores. Those that are not finite are ignored."""
        for best, own in zip(self.hits, scores, strict=True):
            good = np.isfinite(own)
            if len(best) == self._count:
                good &= own >= best[-1].score
            if good.any():
                found = map(Hit, ids[good], own[good].tolist())
                best[:] = heapq.nsmallest(self._count, [*best, *found], key=lambda hit: (-hit.score, hit.id))
