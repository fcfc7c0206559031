"""Runs the last block's MLP only on the rows that are captured or sampled, since nothing reads the others."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from vlmtap.actors.protocol import CapturePlan
from vlmtap.actors.worker.device import upload
from vlmtap.actors.worker.tracker import BatchSegment

_MIN_SAVED_FRACTION = 0.25
"""A step is pruned only if that skips at least this fraction of its rows."""


class LastBlockPruner:
    """Wraps the last MLP. It uses only the capture plans, so that all ranks choose the same rows."""

    def __init__(self, inner_points: set[str]) -> None:
        """`inner_points` are inside that MLP. Their hooks expect every row, so using one stops pruning."""
        self._inner_points = inner_points
        self._first_captured: dict[int, float] = {}
        self._rows: np.ndarray | None = None
        self.rows_saved = 0

    def __len__(self) -> int:
        return len(self._first_captured)

    def install(self, mlp: Any) -> None:
        full_forward = mlp.forward

        def forward(hidden: torch.Tensor) -> torch.Tensor:
            rows, self._rows = self._rows, None
            if rows is None:
                return full_forward(hidden)
            self.rows_saved += len(hidden) - len(rows)
            index = upload(rows, hidden.device)
            return torch.zeros_like(hidden).index_copy_(0, index, full_forward(hidden[index]))

        mlp.forward = forward

    def open(self, capture_plan: CapturePlan) -> None:
        used = {point for spec in capture_plan.specs for point in spec.points}
        if self._inner_points.isdisjoint(used | {change.point for change in capture_plan.changes}):
            self._first_captured[capture_plan.key] = (
                np.inf if capture_plan.first_token is None else capture_plan.first_token
            )

    def close(self, key: int) -> None:
        self._first_captured.pop(key, None)

    def expect(self, segments: Sequence[BatchSegment]) -> None:
        """Choose the next step's rows: each request's from its first captured position on, and its last."""
        self._rows, total = None, sum(segment.count for segment in segments)
        if total == len(segments) or not all(segment.key in self._first_captured for segment in segments):
            return
        rows = [
            one.offset
            + np.arange(min(max(self._first_captured[one.key] - one.position, 0), one.count - 1), one.count)
            for one in segments
        ]
        if sum(map(len, rows)) <= (1 - _MIN_SAVED_FRACTION) * total:
            self._rows = np.concatenate(rows)
