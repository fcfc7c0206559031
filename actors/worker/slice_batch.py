"""Concatenates the rows that several requests need from one step, so that each operation runs once."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from vlmtap.actors.protocol import RowRange
from vlmtap.actors.worker.operations import projection_length
from vlmtap.actors.worker.tracker import PendingCapture, SliceKind, StepSlice
from vlmtap.taps.parser import Op


@dataclass(eq=False)
class SliceChunk:
    """A part of a `SliceBatch` that is small enough to process at once."""

    rows: np.ndarray
    """Row indices into the tensor that the hook sees."""
    captures: list[PendingCapture]
    row_ranges: list[RowRange]
    """One for each of `captures`."""
    plans: dict[object, Any] = field(default_factory=dict)
    """A cache of index arrays for these rows, which the first layer computes and the others reuse."""

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of rows that each capture has in this chunk."""
        return np.array([row_range.count for row_range in self.row_ranges])

    @cached_property
    def totals(self) -> np.ndarray:
        """The number of rows that each capture has over all steps."""
        return np.array([len(capture.positions) for capture in self.captures])

    @cached_property
    def targets(self) -> np.ndarray:
        """For `logprob`, the token to score at each row."""
        return np.concatenate(
            [
                np.frombuffer(capture.spec.targets or b"", np.int64)[row_range.first :][: row_range.count]
                for capture, row_range in zip(self.captures, self.row_ranges, strict=True)
            ]
        )

    @cached_property
    def partial(self) -> list[int]:
        """The indices of the captures that have only some of their rows in this chunk."""
        return [
            n for n, capture in enumerate(self.captures) if self.row_ranges[n].count < len(capture.positions)
        ]

    @cached_property
    def ending(self) -> np.ndarray:
        """The indices of the captures whose last row is in this chunk."""
        pairs = zip(self.captures, self.row_ranges, strict=True)
        return np.flatnonzero(
            [row_range.first + row_range.count == len(capture.positions) for capture, row_range in pairs]
        )

    def ended(self, at_once: int) -> list[tuple[np.ndarray, list[RowRange]]]:
        """Split `ending` into groups of `at_once`, each with row ranges that cover its captures in full."""
        if at_once not in self.plans:
            self.plans[at_once] = [
                (
                    indices,
                    [
                        RowRange(capture.key, capture.number, 0, len(capture.positions))
                        for capture in (self.captures[n] for n in indices)
                    ],
                )
                for start in range(0, len(self.ending), at_once)
                for indices in [self.ending[start : start + at_once]]
            ]
        return self.plans[at_once]


class SliceBatch:
    """All of one batch's `StepSlice`s of the same kind, concatenated."""

    def __init__(self, kind: SliceKind, step_slices: list[StepSlice]) -> None:
        self.kind, self.step_slices = kind, step_slices
        self._rows = np.concatenate([step_slice.rows for step_slice in step_slices])
        self._bounds = np.cumsum([0, *(len(step_slice.rows) for step_slice in step_slices)])
        self._chunks: dict[tuple[int, int, int], list[SliceChunk]] = {}

    @cached_property
    def projection(self) -> tuple[Op, ...]:
        """The costly prefix of its operations, which may be empty. See `projection_length`."""
        return self.kind.before[: projection_length(self.kind.before)]

    @cached_property
    def sharing_key(self) -> object:
        """Equal for batches that apply the same projection to the same rows on the same ranks."""
        if not self.projection:
            return self
        return self.projection, self._rows.tobytes(), self.kind.joins, self.kind.collective

    @cached_property
    def longest(self) -> int:
        """The largest position among its rows, plus one. This bounds the keys that a query attends to."""
        return (
            max(
                int(step_slice.capture.positions[step_slice.first + len(step_slice.rows) - 1])
                for step_slice in self.step_slices
            )
            + 1
        )

    def chunks(self, seen: int, count: int, at_once: int) -> list[SliceChunk]:
        """Split the rows that one hook call holds into chunks of at most `at_once`.

        The call holds `count` rows of the flat batch, and earlier calls held `seen`.
        """
        if (call := (seen, count, at_once)) not in self._chunks:
            here = np.flatnonzero((self._rows >= seen) & (self._rows < seen + count))
            self._chunks[call] = [
                self._chunk(here[n : n + at_once], seen) for n in range(0, len(here), at_once)
            ]
        return self._chunks[call]

    def _chunk(self, indices: np.ndarray, seen: int) -> SliceChunk:
        """Build the chunk for these indices into `_rows`. A slice's rows ascend, so each gives one range."""
        bounds = indices.searchsorted(self._bounds)
        owners = np.flatnonzero(counts := np.diff(bounds))
        skipped = indices[bounds[owners]] - self._bounds[owners]
        step_slices = [self.step_slices[owner] for owner in owners.tolist()]
        row_ranges = [
            RowRange(step_slice.capture.key, step_slice.capture.number, step_slice.first + before, count)
            for step_slice, before, count in zip(
                step_slices, skipped.tolist(), counts[owners].tolist(), strict=True
            )
        ]
        return SliceChunk(
            self._rows[indices] - seen, [step_slice.capture for step_slice in step_slices], row_ranges
        )
