"""Tracks which rows of each flat batch belong to which request, and which are still to be captured."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import torch

from vlmtap.actors.protocol import CaptureFailure, CapturePlan, CaptureSpec, Space, Span, space_of
from vlmtap.taps.parser import POOLS, Op, split_at_pool


@dataclass(frozen=True)
class BatchSegment:
    """One request's consecutive rows in a flat batch, the tensor into which vLLM packs all requests."""

    key: int
    offset: int
    """The index of its first row in the batch."""
    position: int
    """The absolute position of its first row in the request."""
    count: int


@dataclass(frozen=True)
class ColumnShard:
    """The part of a point's columns that this rank holds under tensor parallelism."""

    shard: int = 0
    shards: int = 1
    reports: bool = True
    """Whether this rank sends the shard. If several ranks hold the same one, only the first does."""


@dataclass(frozen=True, eq=False)
class SliceKind:
    """What capture specs must have in common for their rows to be processed together.

    `before`, `pool` and `after` are their operations, split at the pool.
    """

    members: dict[str, int]
    """The points that this rank works on, each with its index in `CaptureSpec.points`."""
    space: Space
    before: tuple[Op, ...]
    pool: str | None
    after: tuple[Op, ...]
    indexed: bool
    scores: bool
    """The rows are turned into log-probabilities of the spec's `targets`."""
    keys: int
    """For attention, the number of output columns per head. Otherwise 0."""
    joins: bool
    """The operations need whole rows, so the ranks first all-gather their columns."""
    collective: bool
    """The work includes a collective, so every rank must do it, whether or not it sends the result."""


@dataclass(eq=False)
class PendingCapture:
    """The progress of one `CaptureSpec` of one request."""

    key: int
    number: int
    """The spec's index in `CapturePlan.specs`."""
    spec: CaptureSpec
    kind: SliceKind
    positions: np.ndarray
    two_way: Sequence[Span] = ()
    sent: int = 0
    """How many of `positions` have been captured."""
    pools: dict[str, tuple[torch.Tensor, int]] = field(default_factory=dict)
    """For each point, the running sum or maximum of an unfinished pool, and how many rows it covers."""


@dataclass(frozen=True)
class StepSlice:
    """The rows of one capture that lie in the current batch."""

    capture: PendingCapture
    first: int
    """The index of the first of them in `capture.positions`."""
    rows: np.ndarray
    """Their indices in the batch."""


class CaptureTracker:
    """Hands out every wanted row exactly once, however vLLM chunks, reorders or recomputes requests."""

    def __init__(self, column_shards: Mapping[str, ColumnShard]) -> None:
        self._column_shards = column_shards
        self._captures: dict[int, list[PendingCapture]] = {}
        self._kind = lru_cache(1024)(self._make_kind)

    def __len__(self) -> int:
        return len(self._captures)

    def open(self, capture_plan: CapturePlan) -> None:
        if capture_plan.key in self._captures:  # A preempted request may be announced again.
            return
        captures = self._captures[capture_plan.key] = []
        for number, spec in enumerate(capture_plan.specs):
            keys = 0 if spec.keys is None else 1 if spec.sums_keys else len(spec.keys) // 8
            kind = self._kind(spec.points, spec.ops, spec.indexed, spec.targets is not None, keys)
            if kind.members:
                positions = np.frombuffer(spec.rows, np.int64)
                captures.append(
                    PendingCapture(capture_plan.key, number, spec, kind, positions, capture_plan.two_way)
                )

    def close(self, key: int) -> None:
        self._captures.pop(key, None)

    def take_slices(
        self, space: Space, segments: Iterable[BatchSegment]
    ) -> tuple[dict[SliceKind, list[StepSlice]], list[CaptureFailure]]:
        """Return this batch's slices to capture, and a failure for each request with skipped rows."""
        step_slices: dict[SliceKind, list[StepSlice]] = defaultdict(list)
        failures = []
        for segment in segments:
            for capture in self._captures.get(segment.key, ()):
                first, stop = (
                    capture.sent,
                    int(capture.positions.searchsorted(segment.position + segment.count)),
                )
                if capture.kind.space != space or stop <= first:
                    continue
                positions = capture.positions[first:stop]
                if positions[0] < segment.position:
                    failures.append(
                        CaptureFailure(segment.key, f"the engine skipped position {positions[0]} of {space}")
                    )
                    continue
                capture.sent = stop
                step_slices[capture.kind].append(
                    StepSlice(capture, first, positions + (segment.offset - segment.position))
                )
        return dict(step_slices), failures

    def _make_kind(
        self, points: tuple[str, ...], ops: tuple[Op, ...], indexed: bool, scores: bool, keys: int
    ) -> SliceKind:
        column_shards = {
            point: self._column_shards[point] for point in points if point in self._column_shards
        }
        sharded = any(column_shard.shards > 1 for column_shard in column_shards.values())
        joins = sharded and any(op.name not in POOLS for op in ops)
        collective = joins or scores or any(op.name == "logits" for op in ops)
        members = {
            point: points.index(point)
            for point, column_shard in column_shards.items()
            if collective or column_shard.reports
        }
        return SliceKind(
            members, space_of(points[0]), *split_at_pool(ops), indexed, scores, keys, joins, collective
        )


@dataclass
class RowCounter:
    """Counts the rows that one point's hook sees in one batch. A tower may take several calls for a batch."""

    expected: int
    per_token: bool
    seen: int = 0
    calls: int = 0

    def saw(self, rows: int) -> None:
        self.seen += rows
        self.calls += 1

    def miscount(self, point: str) -> str | None:
        """Describe the mismatch if the count is wrong. A decoder batch may have extra rows of padding."""
        padded = self.per_token and self.calls == 1 and self.seen > self.expected
        if self.seen == self.expected or padded:
            return None
        return f"{point} showed {self.seen} rows for a batch of {self.expected}"
