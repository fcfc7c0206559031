"""Groups the taps that differ only in their block, and splits their work between ranks and replica."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import msgspec
import numpy as np
import torch

from vlmtap.actors.engine.row_accumulator import RowAccumulator
from vlmtap.actors.engine.selection import PointPositions, candidates, select
from vlmtap.actors.preprocess.layout import PromptLayout
from vlmtap.actors.protocol import CaptureSpec, space_of
from vlmtap.taps.parser import Op, split_at_pool
from vlmtap.types.catalog import LOGPROB, BoundTap

LAST_STAGE_OPS = ("norm", "logits")
"""These operations need weights that only the last pipeline stage holds."""


@dataclass(frozen=True)
class SelectionContext:
    """What a tap group needs to know about its request and its engine."""

    layout: PromptLayout
    sample_key: str
    max_new_tokens: int
    stages: int


class TapGroup:
    """Taps such as `layer.*:image:mean`, which share their capture specs.

    A group has at most two specs: one for rows that the ranks pool, and one for rows that they send unpooled.
    A pool over prompt and generated tokens needs both, and is finished in the replica.
    """

    def __init__(self, taps: Sequence[BoundTap], context: SelectionContext) -> None:
        self.taps, self.bound = taps, taps[0]
        self.points = tuple(dict.fromkeys(tap.point.name for tap in taps))
        self.space = space_of(self.points[0])
        self.accumulators: list[RowAccumulator] = []
        self.deferred_ops: tuple[Op, ...] = ()
        """The operations that remain to be applied to the result of `collect`."""
        self._context = context
        self._positions = PointPositions.of(context.layout, self.space, context.sample_key)
        self._pooled: RowAccumulator | None = None
        self._unpooled: RowAccumulator | None = None
        self._pool: str | None = None
        self._plan()

    def positions(self, new_tokens: int) -> np.ndarray:
        """The selected positions, after `new_tokens` tokens have been sampled."""
        return select(self.bound.tap.selections, self._positions, self.generated(new_tokens))

    def row_count(self, new_tokens: int) -> int:
        """The length of `positions`, which may be too large to build before the limits are checked."""
        return len(self.positions(new_tokens))

    def generated(self, new_tokens: int) -> int:
        """How many generated tokens have a row. The last token sampled is never fed back, so it has none."""
        return max(new_tokens - 1, 0) if self.space == "tokens" else 0

    def end(self, new_tokens: int) -> int:
        """One past the last position for which the ranks must deliver a row."""
        return self._positions.count + self.generated(new_tokens)

    def collect(self, positions: np.ndarray, new_tokens: int, logprobs: Sequence[float]) -> torch.Tensor:
        """Return the delivered values as `[points, rows, width]`. `positions` must not be empty."""
        return self._joined(self._context.layout.in_engine(self.space, positions))

    def _plan(self) -> None:
        """Decide which positions to capture, and how many of the operations the ranks apply."""
        ops, widths = self.bound.ops, [shape.width for shape in self.bound.shapes]
        on_ranks = len(ops)
        if self._context.stages > 1 and self.points != ("final",):
            on_ranks = next((n for n, op in enumerate(ops) if op.name in LAST_STAGE_OPS), on_ranks)
        most = self.generated(self._context.max_new_tokens)
        positions, certain = candidates(self.bound.tap.selections, self._positions, most)
        positions = np.sort(self._context.layout.in_engine(self.space, positions))
        before, pool, _ = split_at_pool(ops[:on_ranks])
        # Unpooled rows are sent in full. If operations such as +logits would widen them, defer those.
        unpooled = len(positions) - self._poolable(positions, certain)
        if pool and unpooled * widths[len(before)] > len(positions) * widths[0]:
            on_ranks = 0
        indexed = self.bound.tap.has_indices and on_ranks == len(ops)
        self._add_accumulators(
            CaptureSpec(self.points, b"", ops[:on_ranks], indexed), widths[: on_ranks + 1], positions, certain
        )
        self.deferred_ops += ops[on_ranks:]

    def _add_accumulators(
        self, spec: CaptureSpec, widths: Sequence[int], positions: np.ndarray, certain: bool
    ) -> None:
        """Create the accumulators for a spec, splitting a pool that the ranks cannot finish.

        `widths` holds the width before each of the spec's operations, and after the last.
        """
        before, pool, after = split_at_pool(spec.ops)
        split = self._poolable(positions, certain)
        width = widths[-1] * (2 if spec.indexed else 1)
        if pool is None:
            self._unpooled = self._accumulator(spec, positions, width)
        elif split == len(positions):
            self._pooled = self._accumulator(spec, positions, width)
        else:
            self._pool, self.deferred_ops, width = pool, after, widths[len(before)]
            spec = msgspec.structs.replace(spec, ops=before, indexed=False)
            summing = msgspec.structs.replace(spec, ops=(*before, Op("max" if pool == "max" else "sum")))
            self._pooled = self._accumulator(summing, positions[:split], width)
            self._unpooled = self._accumulator(spec, positions[split:], width)

    def _poolable(self, positions: np.ndarray, certain: bool) -> int:
        """How many of the leading positions the ranks may pool.

        vLLM may run a step past a request's end, and a rank cannot tell, so it never pools generated rows.
        """
        return int(positions.searchsorted(self._positions.count)) if certain else 0

    def _accumulator(self, spec: CaptureSpec, positions: np.ndarray, width: int) -> RowAccumulator | None:
        if not len(positions):
            return None
        self.accumulators.append(
            RowAccumulator(msgspec.structs.replace(spec, rows=positions.tobytes()), width)
        )
        return self.accumulators[-1]

    def _joined(self, positions: np.ndarray) -> torch.Tensor:
        """Return `[points, rows, width]` from the accumulators, finishing a split pool if there is one."""
        chunks, rest = [], positions
        if self._pooled:
            chunks.append(self._pooled.rows())
        if self._unpooled:
            rest = np.setdiff1d(positions, self._pooled.positions) if self._pooled else positions
            chunks += [self._unpooled.rows(rest)] if len(rest) else []
        if self._pool is None:
            return chunks[0]
        rows = torch.cat([chunk.float() for chunk in chunks], dim=1)
        if self._pool == "max":
            return rows.amax(1, keepdim=True)
        return rows.sum(1, keepdim=True) / (len(positions) if self._pool == "mean" else 1)


class LogprobGroup(TapGroup):
    """A `logprob` tap. The ranks score each prompt token from the row before it, and vLLM scores the rest."""

    def generated(self, new_tokens: int) -> int:
        return new_tokens

    def collect(self, positions: np.ndarray, new_tokens: int, logprobs: Sequence[float]) -> torch.Tensor:
        given, sampled = np.split(positions, [positions.searchsorted(self._positions.count)])
        scores = torch.tensor([logprobs[at] for at in sampled - self._positions.count]).view(1, -1, 1)
        return torch.cat([self._joined(given - 1), scores], dim=1) if len(given) else scores

    def _plan(self) -> None:
        layout = self._context.layout
        self._positions = replace(self._positions, absent=np.append(layout.image_positions, 0))
        positions, _ = candidates(self.bound.tap.selections, self._positions, self._context.max_new_tokens)
        given = positions[positions < self._positions.count]
        targets = np.array(layout.token_ids, np.int64)[given].tobytes()
        self._add_accumulators(CaptureSpec(("final",), b"", targets=targets), [1], given - 1, certain=True)
        self.deferred_ops = self.bound.ops


class AttentionGroup(TapGroup):
    """Taps of attention weights.

    The ranks capture the queries as rows of `[heads * candidate keys]`, and average them unless the tap asks
    for each query. `collect` reshapes the result to `[points, queries * keys, heads]`.
    """

    def positions(self, new_tokens: int) -> np.ndarray:
        return np.tile(super().positions(new_tokens), self._query_rows(new_tokens))

    def row_count(self, new_tokens: int) -> int:
        return len(super().positions(new_tokens)) * self._query_rows(new_tokens)

    def collect(self, positions: np.ndarray, new_tokens: int, logprobs: Sequence[float]) -> torch.Tensor:
        queries = self._context.layout.in_engine(self.space, self._queries(new_tokens))
        weights = self._joined(queries).unflatten(-1, (self.bound.point.width, -1)).mT
        if self._sums_keys:
            return weights[:, 0] / (len(positions) if self.bound.ops[0].name == "mean" else 1)
        keys = self._keys.searchsorted(super().positions(new_tokens))
        return weights[:, :, torch.from_numpy(keys)].flatten(1, 2)

    def _queries(self, new_tokens: int) -> np.ndarray:
        return select(self.bound.tap.queries, self._positions, self.generated(new_tokens))

    def _query_rows(self, new_tokens: int) -> int:
        """How many rows the result has for each key."""
        count = len(self._queries(new_tokens))
        return count if self.bound.tap.each_query else min(count, 1)

    def _plan(self) -> None:
        tap, ops, most = self.bound.tap, self.bound.ops, self.generated(self._context.max_new_tokens)
        in_engine = partial(self._context.layout.in_engine, self.space)
        self._keys, certain = candidates(tap.selections, self._positions, most)
        # A sum over keys commutes with the mean over queries. Keys that were never generated add zero.
        self._sums_keys = certain and ops[:1] in ((Op("sum"),), (Op("mean"),))
        if len(self._keys):
            over_queries = () if tap.each_query else (Op("mean"),)
            keys = in_engine(self._keys).tobytes()
            spec = CaptureSpec(self.points, b"", over_queries, keys=keys, sums_keys=self._sums_keys)
            width = self.bound.point.width * (1 if self._sums_keys else len(self._keys))
            queries, certain = candidates(tap.queries, self._positions, most)
            self._add_accumulators(spec, [width] * 2, np.sort(in_engine(queries)), certain)
        self.deferred_ops = ops[self._sums_keys :]


def group_taps(taps: Sequence[BoundTap], context: SelectionContext) -> list[TapGroup]:
    """Group the taps by `BoundTap.kind`."""
    alike: dict[str, list[BoundTap]] = {}
    for tap in taps:
        alike.setdefault(tap.kind, []).append(tap)
    return [
        (LogprobGroup if point.name == LOGPROB else AttentionGroup if point.is_attention else TapGroup)(
            some, context
        )
        for some in alike.values()
        for point in [some[0].point]
    ]
