"""One request's capture as the replica sees it: the order that goes out and the record that comes of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from vlmtap.actors.engine.gather import Gather
from vlmtap.actors.engine.selection import RowGroups, candidates, select
from vlmtap.actors.families.layout import NO_PATCH
from vlmtap.actors.prepare.layout import PromptLayout
from vlmtap.actors.protocol import Order, Piece, Space, Want, space_of
from vlmtap.catalog import BoundTap
from vlmtap.errors import NotFiniteError
from vlmtap.record import Record
from vlmtap.request import Request
from vlmtap.taps import Pool


@dataclass(frozen=True)
class _Parts:
    """A tap's rows: those that the ranks pool, and those that come one by one."""

    bound: BoundTap
    pooled: Gather | None
    single: Gather | None


class Assembly:
    def __init__(
        self, key: int, request: Request, taps: Sequence[BoundTap], layout: PromptLayout, afresh: bool = False
    ) -> None:
        self._id, self._layout = request.id, layout
        self._sample_key = f"{request.sampling.seed}:{request.id}"
        self._gathers: list[Gather] = []
        # The last token sampled is never fed back.
        self._most_generated = max(request.sampling.max_new_tokens - 1, 0)
        self._parts = [self._plan(bound, self._most_generated) for bound in taps]
        self.order = self._order(key, afresh)
        self.feature_bytes = sum(
            (1 if gather.pool else len(gather.positions)) * gather.width * size
            for parts in self._parts
            for size in [getattr(torch, parts.bound.column.dtype).itemsize]
            for gather in (parts.pooled, parts.single)
            if gather
        )

    @property
    def needs_tower(self) -> bool:
        return any(space_of(gather.point) != "tokens" for gather in self._gathers)

    def add(self, piece: Piece, tensor: torch.Tensor) -> None:
        self._gathers[piece.want].add(piece, tensor)

    def missing(self, output_token_ids: Sequence[int]) -> list[str]:
        """The points that still owe rows, now that the request's length is known."""
        return [g.point for g in self._gathers if not g.has_rows_before(self._end(g, output_token_ids))]

    def record(self, output_token_ids: list[int], output_text: str) -> Record:
        columns = {parts.bound.column.name: parts.bound.column for parts in self._parts}
        record = Record(self._id, columns, {}, {}, {}, self._layout.token_ids, output_token_ids, output_text)
        generated = max(len(output_token_ids) - 1, 0)
        for parts in self._parts:
            name, space = parts.bound.column.name, space_of(parts.bound.point.name)
            fed_back = generated if space == "tokens" else 0
            positions = self.positions(parts.bound, generated)
            record.features[name] = _feature(parts, self._in_engine(space, positions))
            if not parts.bound.column.one_row:
                patches = np.pad(
                    self._layout.patches(space), ((0, fed_back), (0, 0)), constant_values=NO_PATCH
                )
                record.positions[name] = torch.from_numpy(positions.astype(np.int32))
                record.patches[name] = torch.from_numpy(patches[positions])
        return record

    def most_rows(self) -> dict[str, int]:
        """The rows that each column has if the request generates all that it may."""
        return {
            tap.column.name: 1 if tap.column.one_row else len(self.positions(tap, self._most_generated))
            for tap in (parts.bound for parts in self._parts)
        }

    def positions(self, bound: BoundTap, generated: int) -> np.ndarray:
        """A tap's positions once `generated` tokens have been fed back."""
        rows = self._describe(space_of(bound.point.name))
        return select(bound.tap.selections, rows, generated if bound.point.per_token else 0)

    def _describe(self, space: Space) -> RowGroups:
        layout = self._layout
        if space == "tokens":
            groups = {"image": layout.image_positions, "answer": layout.answer_positions}
            return RowGroups(len(layout.token_ids), groups, self._sample_key)
        _, tile, row, _ = layout.patches(space).T
        groups = {"cls": np.flatnonzero((tile >= 0) & (row < 0)), "patches": np.flatnonzero(row >= 0)}
        return RowGroups(len(tile), groups, self._sample_key)

    def _in_engine(self, space: Space, positions: np.ndarray) -> np.ndarray:
        return positions if space == "tokens" else self._layout.engine_rows(space)[positions]

    def _plan(self, bound: BoundTap, most_generated: int) -> _Parts:
        space = space_of(bound.point.name)
        rows = self._describe(space)
        positions, certain = candidates(
            bound.tap.selections, rows, most_generated if space == "tokens" else 0
        )
        positions = np.sort(self._in_engine(space, positions))
        # A rank cannot tell a surplus step from a real one, so it never pools generated rows.
        split = int(positions.searchsorted(rows.count)) if bound.tap.pool and certain else 0
        pooled = self._want(bound, positions[:split], bound.tap.pool)
        return _Parts(bound, pooled, self._want(bound, positions[split:], None))

    def _want(self, bound: BoundTap, positions: np.ndarray, pool: Pool | None) -> Gather | None:
        if not len(positions):
            return None
        self._gathers.append(Gather(bound.point.name, bound.point.width, positions, pool))
        return self._gathers[-1]

    def _order(self, key: int, afresh: bool) -> Order:
        row_sets: dict[bytes, int] = {}
        wants = [
            Want(gather.point, row_sets.setdefault(gather.positions.tobytes(), len(row_sets)), gather.pool)
            for gather in self._gathers
        ]
        firsts = [int(gather.positions[0]) for gather in self._gathers if space_of(gather.point) == "tokens"]
        return Order(key, list(row_sets), wants, min(firsts, default=None), afresh)

    def _end(self, gather: Gather, output_token_ids: Sequence[int]) -> int:
        if space_of(gather.point) != "tokens":
            return int(gather.positions[-1]) + 1
        return len(self._layout.token_ids) + max(len(output_token_ids) - 1, 0)


def _feature(parts: _Parts, positions: np.ndarray) -> torch.Tensor | None:
    tap, column = parts.bound.tap, parts.bound.column
    dtype = getattr(torch, column.dtype)
    if not len(positions):
        return None if column.one_row else torch.empty(0, column.width, dtype=dtype)
    chunks = [parts.pooled.partial_pool()] if parts.pooled else []
    rest = np.setdiff1d(positions, parts.pooled.positions) if parts.pooled else positions
    if parts.single and len(rest):
        chunks.append(parts.single.rows(rest))

    feature = chunks[0]
    if column.one_row:
        rows = torch.cat([chunk.float() for chunk in chunks])
        feature = rows.sum(0) / len(positions) if tap.pool == "mean" else rows.amax(0)
    if not feature.isfinite().all():
        raise NotFiniteError(f"the rows of {column.tap} are not finite")
    if tap.l2:
        # The squares of large values overflow in float32, and the row would come out as zeros.
        feature = torch.nn.functional.normalize(feature.double(), dim=-1)
    return feature.to(dtype)
