"""A rank's account of which rows of each flat batch belong to which request."""

from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

import numpy as np

from vlmtap.actors.protocol import Fault, Order, Space, space_of
from vlmtap.taps import Pool


@dataclass(frozen=True)
class Segment:
    """One request's run of rows in a flat batch."""

    key: int
    offset: int
    """Where the run starts in the batch."""
    position: int
    """The absolute position of its first row in the request."""
    count: int


@dataclass(frozen=True)
class Cut:
    """Rows of the batch that are rows `first` and onward of one want."""

    key: int
    want: int
    first: int
    rows: np.ndarray
    pool: Pool | None


@dataclass
class _RowSet:
    positions: np.ndarray
    wants: list[tuple[int, str, Pool | None]] = field(default_factory=list)
    sent: int = 0


class Ledger:
    """Cuts every wanted row exactly once, however the engine chunks, reorders or recomputes."""

    def __init__(self, points: Container[str]) -> None:
        self._points = points
        self._accounts: dict[int, dict[tuple[Space, int], _RowSet]] = {}

    def __len__(self) -> int:
        return len(self._accounts)

    def open(self, order: Order) -> None:
        if order.key in self._accounts:  # A preempted request may be announced again.
            return
        account = self._accounts[order.key] = {}
        for index, want in enumerate(order.wants):
            if want.point in self._points:
                row_set = _RowSet(np.frombuffer(order.row_sets[want.row_set], np.int64))
                row_set = account.setdefault((space_of(want.point), want.row_set), row_set)
                row_set.wants.append((index, want.point, want.pool))

    def close(self, key: int) -> None:
        self._accounts.pop(key, None)

    def cut(self, space: Space, segments: Iterable[Segment]) -> tuple[dict[str, list[Cut]], list[Fault]]:
        """The cuts to make in this batch, by point, and the requests whose rows were skipped."""
        cuts: dict[str, list[Cut]] = defaultdict(list)
        faults = []
        for segment in segments:
            for (row_space, _), row_set in self._accounts.get(segment.key, {}).items():
                first = row_set.sent
                stop = int(row_set.positions.searchsorted(segment.position + segment.count))
                if row_space != space or stop <= first:
                    continue
                due = row_set.positions[first:stop]
                if due[0] < segment.position:
                    faults.append(Fault(segment.key, f"the engine skipped position {due[0]} of {space}"))
                    continue
                row_set.sent = stop
                rows = due + (segment.offset - segment.position)
                for want, point, pool in row_set.wants:
                    cuts[point].append(Cut(segment.key, want, first, rows, pool))
        return dict(cuts), faults
