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
    """One request's run of rows in a flat batch."""

    key: int
    offset: int
    """Where the run starts in the batch."""
    position: int
    """The absolute position of its first row in the request."""
    count: int


@dataclass(frozen=True)
class ColumnShard:
    """This rank's part of a point's columns."""

    shard: int = 0
    shards: int = 1
    reports: bool = True
    """Of neighbours that hold the same columns, the first does."""


@dataclass(frozen=True, eq=False)
class SliceKind:
    """What wants have in common if one kernel can serve them all."""

    members: dict[str, int]
    """The points that this rank works on, each with its place among the want's."""
    space: Space
    before: tuple[Op, ...]
    pool: str | None
    after: tuple[Op, ...]
    indexed: bool
    scores: bool
    keys: int
    """For attention, the columns that each head gives."""
    joins: bool
    """The ranks put their columns together first."""
    collective: bool


@dataclass(eq=False)
class PendingCapture:
    """One want of one request."""

    key: int
    number: int
    spec: CaptureSpec
    kind: SliceKind
    positions: np.ndarray
    two_way: Sequence[Span] = ()
    sent: int = 0
    pools: dict[str, tuple[torch.Tensor, int]] = field(default_factory=dict)
    """By point, a pool that is not yet complete, and how many rows it holds."""


@dataclass(frozen=True)
class StepSlice:
    """Rows of the batch that are rows `first` and onward of one want."""

    capture: PendingCapture
    first: int
    rows: np.ndarray


class CaptureTracker:
    """Cuts every wanted row exactly once, however the engine chunks, reorders or recomputes."""

    def __init__(self, column_shards: Mapping[str, ColumnShard]) -> None:
        self._column_shards = column_shards
        self._accounts: dict[int, list[PendingCapture]] = {}
        self._kind = lru_cache(1024)(self._make_kind)

    def __len__(self) -> int:
        return len(self._accounts)

    def open(self, capture_plan: CapturePlan) -> None:
        if capture_plan.key in self._accounts:  # A preempted request may be announced again.
            return
        account = self._accounts[capture_plan.key] = []
        for number, spec in enumerate(capture_plan.specs):
            keys = 0 if spec.keys is None else 1 if spec.sums_keys else len(spec.keys) // 8
            kind = self._kind(spec.points, spec.ops, spec.indexed, spec.targets is not None, keys)
            if kind.members:
                positions = np.frombuffer(spec.rows, np.int64)
                account.append(
                    PendingCapture(capture_plan.key, number, spec, kind, positions, capture_plan.two_way)
                )

    def close(self, key: int) -> None:
        self._accounts.pop(key, None)

    def take_slices(
        self, space: Space, segments: Iterable[BatchSegment]
    ) -> tuple[dict[SliceKind, list[StepSlice]], list[CaptureFailure]]:
        """The cuts to make in this batch, and the requests whose rows were skipped."""
        step_slices: dict[SliceKind, list[StepSlice]] = defaultdict(list)
        failures = []
        for segment in segments:
            for capture in self._accounts.get(segment.key, ()):
                first, stop = (
                    capture.sent,
                    int(capture.positions.searchsorted(segment.position + segment.count)),
                )
                if capture.kind.space != space or stop <= first:
                    continue
                due = capture.positions[first:stop]
                if due[0] < segment.position:
                    failures.append(
                        CaptureFailure(segment.key, f"the engine skipped position {due[0]} of {space}")
                    )
                    continue
                capture.sent = stop
                step_slices[capture.kind].append(
                    StepSlice(capture, first, due + (segment.offset - segment.position))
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
    """One point during one batch. A tower may show its rows over several calls."""

    expected: int
    per_token: bool
    seen: int = 0
    calls: int = 0

    def saw(self, rows: int) -> None:
        self.seen += rows
        self.calls += 1

    def miscount(self, point: str) -> str | None:
        padded = self.per_token and self.calls == 1 and self.seen > self.expected
        if self.seen == self.expected or padded:
            return None
        return f"{point} showed {self.seen} rows for a batch of {self.expected}"
