"""Finds the examples in which each latent, which is one column of a tap's values, is strongest."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Self

import numpy as np
import torch

from vlmtap.errors import UsageError
from vlmtap.store.format.token_row_group import Rows
from vlmtap.store.read.shuffle.dataset import check_whole, feature_tensor
from vlmtap.types.record import Column

_CANDIDATE = np.dtype([("latent", np.int64), ("value", np.float32), ("position", np.int32), ("id", object)])
_FEWEST_TO_MERGE = 4096


@dataclass(frozen=True)
class Examples:
    """The strongest examples of one latent, with the strongest first. Each id comes at most once."""

    ids: list[str]
    positions: torch.Tensor
    """int32: the position at which the latent is strongest in each example, or -1 for a `[width]` tap."""
    values: torch.Tensor
    """float32: the latent's value at that position."""


class TopExamples:
    """Keeps the `k` strongest examples of each latent among the rows that it is given.

    A value of exactly zero means that the latent did not fire, so it is never an example.
    """

    def __init__(self, column: Column, latents: Iterable[int] | None, k: int) -> None:
        check_whole("k", k, 1)
        self._column, self._k = column, k
        self._latents = None if latents is None else _checked(latents, column)
        self._best = np.empty(0, _CANDIDATE)
        """The examples so far, sorted by latent and then by strength."""
        self._candidates: list[np.ndarray] = []
        self._waiting = 0
        self._thresholds = np.empty(0, np.float32)
        """For each latent, the value that an example must reach."""

    def add(self, rows: Rows) -> None:
        if not len(rows["ids"]):
            return
        values = feature_tensor(rows, self._column).float().numpy()
        latents = rows.get("indices", np.arange(values.shape[1])[None])
        if self._latents is not None and "indices" in rows:
            values = np.where(np.isin(latents, self._latents), values, np.float32(0))
        elif self._latents is not None:
            values, latents = values[:, self._latents], np.array(self._latents, np.int64)[None]
        missing = int(latents.max(initial=0)) + 1 - len(self._thresholds)
        if missing > 0:
            self._thresholds = np.pad(self._thresholds, (0, missing), constant_values=-np.inf)
        row, place = np.nonzero((values >= self._thresholds[latents]) & (values != 0))
        found = np.empty(len(row), _CANDIDATE)
        found["latent"] = np.broadcast_to(latents, values.shape)[row, place]
        found["value"], found["id"] = values[row, place], rows["ids"][row]
        found["position"] = rows["positions"][row] if "positions" in rows else -1
        self._keep(found)

    def merge(self, other: Self) -> None:
        """Add the examples that another instance has found in other rows."""
        other._select()
        self._candidates.append(other._best)

    def result(self) -> dict[int, Examples]:
        """Return the examples of each latent that was asked for, or else of each that has fired."""
        self._select()
        latents = self._best["latent"].copy()
        examples = {}
        for latent in np.unique(latents).tolist() if self._latents is None else self._latents:
            best = self._best[slice(*np.searchsorted(latents, [latent, latent + 1]))]
            positions, values = (torch.tensor(best[name].tolist()) for name in ("position", "value"))
            examples[latent] = Examples(best["id"].tolist(), positions.int(), values.float())
        return examples

    def _keep(self, found: np.ndarray) -> None:
        if len(found):
            self._candidates.append(found)
        self._waiting += len(found)
        if self._waiting > max(len(self._best), _FEWEST_TO_MERGE):
            self._select()

    def _select(self) -> None:
        """Reduce the candidates to the best `k` ids of each latent. Ties go to the first id and position."""
        found = np.concatenate([self._best, *self._candidates])
        numbers = {row_id: number for number, row_id in enumerate(sorted(set(found["id"])))}
        ids = np.fromiter(map(numbers.__getitem__, found["id"]), np.int64, len(found))
        order = np.lexsort((found["position"], ids, -found["value"], found["latent"]))
        _, firsts = np.unique((found["latent"] * len(numbers) + ids)[order], return_index=True)
        found = found[order[np.sort(firsts)]]
        ranks = np.arange(len(found)) - np.searchsorted(found["latent"], found["latent"])
        self._best, self._candidates, self._waiting = found[ranks < self._k], [], 0
        weakest = found[(ranks == self._k - 1) & (found["latent"] < len(self._thresholds))]
        self._thresholds[weakest["latent"]] = weakest["value"]


def _checked(latents: Iterable[int], column: Column) -> list[int]:
    if isinstance(latents, np.ndarray | torch.Tensor):
        latents = latents.tolist()
    listed = list(latents) if isinstance(latents, Iterable) else [latents]
    for latent in listed:
        if not isinstance(latent, Integral) or int(latent) < 0:
            raise UsageError(f"a latent is a whole number from 0, not {latent!r}")
        if int(latent) >= column.width and not column.has_indices:
            raise UsageError(f"{column.name} has the latents 0 to {column.width - 1}, not {latent}")
    return list(dict.fromkeys(map(int, listed)))
