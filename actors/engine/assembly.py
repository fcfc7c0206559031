"""One request's capture as the replica sees it: the order that goes out and the record that comes of it."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from vlmtap.actors.engine.bundles import LAST_STAGE_OPS, Asking, Bundle, Logprobs, bundled
from vlmtap.actors.engine.changes import changes_for
from vlmtap.actors.engine.cost import taps_cost
from vlmtap.actors.families.layout import NO_PATCH
from vlmtap.actors.prepare.layout import PromptLayout
from vlmtap.actors.protocol import Block, LateWork, Order, Piece, space_of
from vlmtap.actors.rank.operations import Operations
from vlmtap.catalog import BoundEdit, BoundTap
from vlmtap.errors import NotFiniteError
from vlmtap.record import Record
from vlmtap.request import Request
from vlmtap.shapes import Readouts

OnRanks = Callable[[LateWork], bytes]


class Assembly:
    def __init__(
        self,
        key: int,
        request: Request,
        taps: Sequence[BoundTap],
        layout: PromptLayout,
        afresh: bool = False,
        edits: Sequence[BoundEdit] = (),
        stages: int = 1,
        default_edits: bool = False,
    ) -> None:
        self._id, self._layout, self._new_tokens = request.id, layout, request.sampling.max_new_tokens
        self._columns = {tap.column.name: tap.column for tap in taps}
        asking = Asking(layout, f"{request.sampling.seed}:{request.id}", self._new_tokens, stages)
        self._bundles = bundled(taps, asking)
        self._gathers = [gather for bundle in self._bundles for gather in bundle.gathers]
        wants = [gather.want for gather in self._gathers]
        firsts = [int(one.positions[0]) for one in self._gathers if space_of(one.want.points[0]) == "tokens"]
        changes = changes_for(edits, request.editing.tensors, asking, default_edits)
        self.order = Order(key, wants, min(firsts, default=None), afresh, *changes, two_way=layout.two_way)
        self.record_bytes = sum(map(self._record_bytes, self._bundles))
        self.feature_bytes = sum(max(_gathered_bytes(one), self._record_bytes(one)) for one in self._bundles)
        """What the replica holds until the record is made. Rows that it pools itself count in full."""
        self.scores_output = any(isinstance(bundle, Logprobs) for bundle in self._bundles)
        self.needs_ranks = any(map(_needs_ranks, self._bundles))
        """Some operation is left that only the ranks have the weights for."""

    @property
    def needs_tower(self) -> bool:
        points = [want.points[0] for want in self.order.wants] + [one.point for one in self.order.changes]
        return any(space_of(point) != "tokens" for point in points)

    def add(self, block: Block, piece: Piece, values: np.ndarray) -> None:
        self._gathers[piece.want].add(block, piece, values)

    def missing(self, output_token_ids: Sequence[int]) -> list[str]:
        """Points that still owe rows, now that the request's length is known."""
        return [
            point
            for bundle in self._bundles
            for gather in bundle.gathers
            if (point := gather.missing(bundle.end(len(output_token_ids))))
        ]

    def record(
        self,
        output_token_ids: list[int],
        output_text: str,
        logprobs: Sequence[float] = (),
        on_ranks: OnRanks | None = None,
    ) -> Record:
        features = dict.fromkeys(self._columns)
        record = Record(
            self._id, self._columns, features, {}, {}, self._layout.token_ids, output_token_ids, output_text
        )
        record.frame_times = self._layout.frame_times
        for bundle in self._bundles:
            column, new_tokens = bundle.bound.column, len(output_token_ids)
            positions = bundle.positions(new_tokens)
            if len(positions):
                values = _applied(bundle, bundle.collect(positions, new_tokens, logprobs), on_ranks)
            elif column.one_row:
                continue
            else:
                values = torch.empty(len(bundle.points), 0, column.width * (1 + column.has_indices))
            _fill(record, bundle, values)
            if not column.one_row:
                more = ((0, bundle.generated(new_tokens)), (0, 0))
                patches = np.pad(self._layout.patches(bundle.space), more, constant_values=NO_PATCH)
                names = [tap.column.name for tap in bundle.taps]
                record.positions |= dict.fromkeys(names, torch.from_numpy(positions.astype(np.int32)))
                record.patches |= dict.fromkeys(names, torch.from_numpy(patches[positions]))
        return record

    def cost(self, readouts: Readouts) -> int:
        """Of the taps' operations, in multiply-adds."""
        return taps_cost(self._bundles, readouts, len(self._layout.token_ids) + self._new_tokens)

    def most_rows(self) -> dict[str, int]:
        """The rows that each column has if the request generates all that it may."""
        return {tap.column.name: self._most_rows(bundle) for bundle in self._bundles for tap in bundle.taps}

    def _most_rows(self, bundle: Bundle) -> int:
        return 1 if bundle.bound.column.one_row else len(bundle.positions(self._new_tokens))

    def _record_bytes(self, bundle: Bundle) -> int:
        column = bundle.bound.column
        values = len(bundle.taps) * self._most_rows(bundle) * column.width * (1 + column.has_indices)
        return values * getattr(torch, column.dtype).itemsize


def _gathered_bytes(bundle: Bundle) -> int:
    values = sum(math.prod(gather.shape) for gather in bundle.gathers)
    return values * getattr(torch, bundle.bound.column.dtype).itemsize


def _needs_ranks(bundle: Bundle) -> bool:
    return any(op.name in (*LAST_STAGE_OPS, "head") for op in bundle.late)


def _applied(bundle: Bundle, values: torch.Tensor, on_ranks: OnRanks | None) -> torch.Tensor:
    if not bundle.late:
        return values
    column = bundle.bound.column
    if not _needs_ranks(bundle):
        return torch.stack(
            [Operations().run(bundle.late, rows, column.has_indices, rows.device) for rows in values]
        )
    assert on_ranks is not None
    work = LateWork(bundle.late, column.has_indices, tuple(values.shape), values.float().numpy().tobytes())
    result = torch.frombuffer(bytearray(on_ranks(work)), dtype=torch.float32)
    return result.view(len(values), -1, column.width * (1 + column.has_indices))


def _fill(record: Record, bundle: Bundle, values: torch.Tensor) -> None:
    """`values` are `[points, rows, width]`, with any indices as further columns."""
    column, members = bundle.bound.column, {point: n for n, point in enumerate(bundle.points)}
    values, indices = values[..., : column.width], values[..., column.width :]
    if values.numel() and not all(map(math.isfinite, values.aminmax())):
        tap = next(tap for tap in bundle.taps if not values[members[tap.point.name]].isfinite().all())
        raise NotFiniteError(f"the rows of {tap.column.tap} are not finite")
    if bundle.bound.tap.l2:
        # The squares of large values overflow in float32, and the row would come out as zeros.
        values = torch.nn.functional.normalize(values.double(), dim=-1)
    features = _apart(values.to(getattr(torch, column.dtype)), column.one_row)
    record.features |= {tap.column.name: features[members[tap.point.name]] for tap in bundle.taps}
    if column.has_indices:
        picked = _apart(indices.view(torch.int32), column.one_row)
        record.indices |= {tap.column.name: picked[members[tap.point.name]] for tap in bundle.taps}


def _apart(values: torch.Tensor, one_row: bool) -> list[torch.Tensor]:
    """Each with a storage of its own size, since saving a view saves all that it is a view of."""
    if not values.numel():
        return list(values)
    values = values[:, 0] if one_row else values
    if not values[0].is_contiguous() or values.stride(-1) != 1:
        values = values.new_empty(values.shape).copy_(values)
    return [torch.from_numpy(member).view(values.dtype) for member in values.view(torch.uint8).numpy()]
