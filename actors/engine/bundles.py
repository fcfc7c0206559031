"""Taps that differ only in their block: what the ranks are asked for, and what is left to do here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import torch

from vlmtap.actors.engine.gather import Gather
from vlmtap.actors.engine.selection import RowGroups, candidates, select
from vlmtap.actors.prepare.layout import PromptLayout
from vlmtap.actors.protocol import Want, space_of
from vlmtap.catalog import LOGPROB, BoundTap
from vlmtap.taps import Op, split_at_pool

LAST_STAGE_OPS = ("norm", "logits")


@dataclass(frozen=True)
class Asking:
    """What a bundle needs to know of its request."""

    layout: PromptLayout
    sample_key: str
    max_new_tokens: int
    stages: int


class Bundle:
    def __init__(self, taps: Sequence[BoundTap], asking: Asking) -> None:
        self.taps, self.bound = taps, taps[0]
        self.points = tuple(dict.fromkeys(tap.point.name for tap in taps))
        self.space = space_of(self.points[0])
        self.gathers: list[Gather] = []
        self.late: tuple[Op, ...] = ()
        """The operations that remain to be applied to what `collect` gives."""
        self._asking = asking
        self._groups = RowGroups.of(asking.layout, self.space, asking.sample_key)
        self._pooled: Gather | None = None
        self._single: Gather | None = None
        self._pool: str | None = None
        self._plan()

    def positions(self, new_tokens: int) -> np.ndarray:
        """The selected positions, once so many tokens have been sampled."""
        return select(self.bound.tap.selections, self._groups, self.generated(new_tokens))

    def generated(self, new_tokens: int) -> int:
        """The last token sampled is never fed back."""
        return max(new_tokens - 1, 0) if self.space == "tokens" else 0

    def end(self, new_tokens: int) -> int:
        """The ranks owe no row from this position on."""
        return self._groups.count + self.generated(new_tokens)

    def collect(self, positions: np.ndarray, new_tokens: int, logprobs: Sequence[float]) -> torch.Tensor:
        """`[points, rows, width]`, for positions that are not empty."""
        return self._joined(self._asking.layout.in_engine(self.space, positions))

    def _plan(self) -> None:
        ops, widths = self.bound.ops, [shape.width for shape in self.bound.shapes]
        early = len(ops)
        if self._asking.stages > 1 and self.points != ("final",):
            early = next((n for n, op in enumerate(ops) if op.name in LAST_STAGE_OPS), early)
        most = self.generated(self._asking.max_new_tokens)
        positions, certain = candidates(self.bound.tap.selections, self._groups, most)
        positions = np.sort(self._asking.layout.in_engine(self.space, positions))
        before, pool, _ = split_at_pool(ops[:early])
        # Rows that the ranks cannot pool travel one by one, so they are not widened to logits until later.
        unpooled = len(positions) - self._poolable(positions, certain)
        if pool and unpooled * widths[len(before)] > len(positions) * widths[0]:
            early = 0
        indexed = self.bound.tap.has_indices and early == len(ops)
        self._order(Want(self.points, b"", ops[:early], indexed), widths[: early + 1], positions, certain)
        self.late += ops[early:]

    def _order(self, want: Want, widths: Sequence[int], positions: np.ndarray, certain: bool) -> None:
        """`widths` are those before each of the want's operations, and after the last."""
        before, pool, after = split_at_pool(want.ops)
        split = self._poolable(positions, certain)
        width = widths[-1] * (2 if want.indexed else 1)
        if pool is None:
            self._single = self._gather(want, positions, width)
        elif split == len(positions):
            self._pooled = self._gather(want, positions, width)
        else:
            self._pool, self.late, width = pool, after, widths[len(before)]
            want = msgspec.structs.replace(want, ops=before, indexed=False)
            partial = msgspec.structs.replace(want, ops=(*before, Op("max" if pool == "max" else "sum")))
            self._pooled = self._gather(partial, positions[:split], width)
            self._single = self._gather(want, positions[split:], width)

    def _poolable(self, positions: np.ndarray, certain: bool) -> int:
        """A rank cannot tell a surplus step from a real one, so it never pools generated rows."""
        return int(positions.searchsorted(self._groups.count)) if certain else 0

    def _gather(self, want: Want, positions: np.ndarray, width: int) -> Gather | None:
        if not len(positions):
            return None
        self.gathers.append(Gather(msgspec.structs.replace(want, rows=positions.tobytes()), width))
        return self.gathers[-1]

    def _joined(self, positions: np.ndarray) -> torch.Tensor:
        chunks, rest = [], positions
        if self._pooled:
            chunks.append(self._pooled.rows())
        if self._single:
            rest = np.setdiff1d(positions, self._pooled.positions) if self._pooled else positions
            chunks += [self._single.rows(rest)] if len(rest) else []
        if self._pool is None:
            return chunks[0]
        rows = torch.cat([chunk.float() for chunk in chunks], dim=1)
        if self._pool == "max":
            return rows.amax(1, keepdim=True)
        return rows.sum(1, keepdim=True) / (len(positions) if self._pool == "mean" else 1)


class Logprobs(Bundle):
    """The ranks score the prompt from the rows before its tokens. vLLM scores what it samples."""

    def generated(self, new_tokens: int) -> int:
        return new_tokens

    def collect(self, positions: np.ndarray, new_tokens: int, logprobs: Sequence[float]) -> torch.Tensor:
        given, sampled = np.split(positions, [positions.searchsorted(self._groups.count)])
        scores = torch.tensor([logprobs[at] for at in sampled - self._groups.count]).view(1, -1, 1)
        return torch.cat([self._joined(given - 1), scores], dim=1) if len(given) else scores

    def _plan(self) -> None:
        layout = self._asking.layout
        self._groups = replace(self._groups, absent=np.append(layout.image_positions, 0))
        positions, _ = candidates(self.bound.tap.selections, self._groups, self._asking.max_new_tokens)
        given = positions[positions < self._groups.count]
        targets = np.array(layout.token_ids, np.int64)[given].tobytes()
        self._order(Want(("final",), b"", targets=targets), [1], given - 1, certain=True)
        self.late = self.bound.ops


class Attention(Bundle):
    """To the ranks, the queries are the rows, and the weights on all candidate keys one wide row."""

    def positions(self, new_tokens: int) -> np.ndarray:
        keys = super().positions(new_tokens)
        return keys if len(self._queries(new_tokens)) else keys[:0]

    def collect(self, positions: np.ndarray, new_tokens: int, logprobs: Sequence[float]) -> torch.Tensor:
        weights = (
            self._joined(self._queries(new_tokens)).view(len(self.points), self.bound.point.width, -1).mT
        )
        if not self._sums_keys:
            return weights[:, torch.from_numpy(self._keys.searchsorted(positions))]
        return weights / (len(positions) if self.bound.ops[0].name == "mean" else 1)

    def _queries(self, new_tokens: int) -> np.ndarray:
        return select(self.bound.tap.queries, self._groups, self.generated(new_tokens))

    def _plan(self) -> None:
        tap, ops, most = self.bound.tap, self.bound.ops, self.generated(self._asking.max_new_tokens)
        self._keys, certain = candidates(tap.selections, self._groups, most)
        # A sum over keys and the mean over queries can change places. Keys that never came weigh nothing.
        self._sums_keys = certain and ops[:1] in ((Op("sum"),), (Op("mean"),))
        if len(self._keys):
            want = Want(self.points, b"", (Op("mean"),), keys=self._keys.tobytes(), sums_keys=self._sums_keys)
            width = self.bound.point.width * (1 if self._sums_keys else len(self._keys))
            self._order(want, [width] * 2, *candidates(tap.queries, self._groups, most))
        self.late = ops[self._sums_keys :]


def bundled(taps: Sequence[BoundTap], asking: Asking) -> list[Bundle]:
    alike: dict[str, list[BoundTap]] = {}
    for tap in taps:
        alike.setdefault(tap.kind, []).append(tap)
    return [
        (Logprobs if point.name == LOGPROB else Attention if point.is_attention else Bundle)(some, asking)
        for some in alike.values()
        for point in [some[0].point]
    ]
