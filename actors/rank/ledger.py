"""A rank's account of which rows of each flat batch belong to which request."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import torch

from vlmtap.actors.protocol import Fault, Order, Space, Span, Want, space_of
from vlmtap.taps import POOLS, Op, split_at_pool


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
class Share:
    """This rank's part of a point's columns."""

    shard: int = 0
    shards: int = 1
    reports: bool = True
    """Of neighbours that hold the same columns, the first does."""


@dataclass(frozen=True, eq=False)
class Form:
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
class Debt:
    """One want of one request."""

    key: int
    number: int
    want: Want
    form: Form
    positions: np.ndarray
    two_way: Sequence[Span] = ()
    sent: int = 0
    pools: dict[str, tuple[torch.Tensor, int]] = field(default_factory=dict)
    """By point, a pool that is not yet complete, and how many rows it holds."""


@dataclass(frozen=True)
class Cut:
    """Rows of the batch that are rows `first` and onward of one want."""

    debt: Debt
    first: int
    rows: np.ndarray


class Ledger:
    """Cuts every wanted row exactly once, however the engine chunks, reorders or recomputes."""

    def __init__(self, shares: Mapping[str, Share]) -> None:
        self._shares = shares
        self._accounts: dict[int, list[Debt]] = {}
        self._form = lru_cache(1024)(self._make_form)

    def __len__(self) -> int:
        return len(self._accounts)

    def open(self, order: Order) -> None:
        if order.key in self._accounts:  # A preempted request may be announced again.
            return
        account = self._accounts[order.key] = []
        for number, want in enumerate(order.wants):
            keys = 0 if want.keys is None else 1 if want.sums_keys else len(want.keys) // 8
            form = self._form(want.points, want.ops, want.indexed, want.targets is not None, keys)
            if form.members:
                positions = np.frombuffer(want.rows, np.int64)
                account.append(Debt(order.key, number, want, form, positions, order.two_way))

    def close(self, key: int) -> None:
        self._accounts.pop(key, None)

    def cut(self, space: Space, segments: Iterable[Segment]) -> tuple[dict[Form, list[Cut]], list[Fault]]:
        """The cuts to make in this batch, and the requests whose rows were skipped."""
        cuts: dict[Form, list[Cut]] = defaultdict(list)
        faults = []
        for segment in segments:
            for debt in self._accounts.get(segment.key, ()):
                first, stop = debt.sent, int(debt.positions.searchsorted(segment.position + segment.count))
                if debt.form.space != space or stop <= first:
                    continue
                due = debt.positions[first:stop]
                if due[0] < segment.position:
                    faults.append(Fault(segment.key, f"the engine skipped position {due[0]} of {space}"))
                    continue
                debt.sent = stop
                cuts[debt.form].append(Cut(debt, first, due + (segment.offset - segment.position)))
        return dict(cuts), faults

    def _make_form(
        self, points: tuple[str, ...], ops: tuple[Op, ...], indexed: bool, scores: bool, keys: int
    ) -> Form:
        shares = {point: self._shares[point] for point in points if point in self._shares}
        sharded = any(share.shards > 1 for share in shares.values())
        joins = sharded and any(op.name not in POOLS for op in ops)
        collective = joins or scores or any(op.name == "logits" for op in ops)
        members = {
            point: points.index(point) for point, share in shares.items() if collective or share.reports
        }
        return Form(
            members, space_of(points[0]), *split_at_pool(ops), indexed, scores, keys, joins, collective
        )
