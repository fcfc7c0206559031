"""One step's cuts of one form, end to end, so that one kernel serves all requests."""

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
    """The rows of a run that are taken at once."""

    rows: np.ndarray
    """Where they are in the tensor that a hook sees."""
    captures: list[PendingCapture]
    row_ranges: list[RowRange]
    """One for each of `captures`."""
    plans: dict[object, Any] = field(default_factory=dict)
    """What one layer worked out for these rows, for the others."""

    @cached_property
    def counts(self) -> np.ndarray:
        return np.array([row_range.count for row_range in self.row_ranges])

    @cached_property
    def totals(self) -> np.ndarray:
        return np.array([len(capture.positions) for capture in self.captures])

    @cached_property
    def targets(self) -> np.ndarray:
        return np.concatenate(
            [
                np.frombuffer(capture.spec.targets or b"", np.int64)[row_range.first :][: row_range.count]
                for capture, row_range in zip(self.captures, self.row_ranges, strict=True)
            ]
        )

    @cached_property
    def partial(self) -> list[int]:
        """The places of the pieces that are less than their whole want."""
        return [
            n for n, capture in enumerate(self.captures) if self.row_ranges[n].count < len(capture.positions)
        ]

    @cached_property
    def ending(self) -> np.ndarray:
        """The places of the pieces that end their want."""
        pairs = zip(self.captures, self.row_ranges, strict=True)
        return np.flatnonzero(
            [row_range.first + row_range.count == len(capture.positions) for capture, row_range in pairs]
        )

    def ended(self, at_once: int) -> list[tuple[np.ndarray, list[RowRange]]]:
        """Those, so many at a time, each with a piece that stands for its whole want."""
        if at_once not in self.plans:
            self.plans[at_once] = [
                (
                    places,
                    [
                        RowRange(d.key, d.number, 0, len(d.positions))
                        for d in (self.captures[n] for n in places)
                    ],
                )
                for start in range(0, len(self.ending), at_once)
                for places in [self.ending[start : start + at_once]]
            ]
        return self.plans[at_once]


class SliceBatch:
    def __init__(self, kind: SliceKind, step_slices: list[StepSlice]) -> None:
        self.kind, self.step_slices = kind, step_slices
        self._rows = np.concatenate([step_slice.rows for step_slice in step_slices])
        self._bounds = np.cumsum([0, *(len(step_slice.rows) for step_slice in step_slices)])
        self._chunks: dict[tuple[int, int, int], list[SliceChunk]] = {}

    @cached_property
    def projection(self) -> tuple[Op, ...]:
        """The costly start of its operations, if they have one."""
        return self.kind.before[: projection_length(self.kind.before)]

    @cached_property
    def sharing_key(self) -> object:
        """Equal for runs that apply the same projection to the same rows, and that the same ranks run."""
        if not self.projection:
            return self
        return self.projection, self._rows.tobytes(), self.kind.joins, self.kind.collective

    @cached_property
    def longest(self) -> int:
        """The length of the longest sequence that ends at one of its rows."""
        return (
            max(
                int(step_slice.capture.positions[step_slice.first + len(step_slice.rows) - 1])
                for step_slice in self.step_slices
            )
            + 1
        )

    def chunks(self, seen: int, count: int, at_once: int) -> list[SliceChunk]:
        """Of a call that shows `count` rows of the batch, after `seen` in earlier calls."""
        if (call := (seen, count, at_once)) not in self._chunks:
            here = np.flatnonzero((self._rows >= seen) & (self._rows < seen + count))
            self._chunks[call] = [
                self._chunk(here[n : n + at_once], seen) for n in range(0, len(here), at_once)
            ]
        return self._chunks[call]

    def _chunk(self, places: np.ndarray, seen: int) -> SliceChunk:
        """A cut's rows ascend, so they come in its own order."""
        bounds = places.searchsorted(self._bounds)
        owners = np.flatnonzero(counts := np.diff(bounds))
        skipped = places[bounds[owners]] - self._bounds[owners]
        step_slices = [self.step_slices[owner] for owner in owners.tolist()]
        row_ranges = [
            RowRange(step_slice.capture.key, step_slice.capture.number, step_slice.first + before, count)
            for step_slice, before, count in zip(
                step_slices, skipped.tolist(), counts[owners].tolist(), strict=True
            )
        ]
        return SliceChunk(
            self._rows[places] - seen, [step_slice.capture for step_slice in step_slices], row_ranges
        )
