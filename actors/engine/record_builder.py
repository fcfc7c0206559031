"""Makes one request's capture plan, and builds its record from the rows that the ranks return."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from vlmtap.actors.engine.cost import edits_cost, taps_cost
from vlmtap.actors.engine.edit_specs import edit_specs_for
from vlmtap.actors.engine.merging import MOST_MERGED_ROWS, merged_count, merging_bytes
from vlmtap.actors.engine.storage_ops import apply_storage_ops
from vlmtap.actors.engine.tap_groups import (
    LAST_STAGE_OPS,
    LogprobGroup,
    SelectionContext,
    TapGroup,
    group_taps,
)
from vlmtap.actors.families.layout import NO_PATCH
from vlmtap.actors.preprocess.layout import PromptLayout
from vlmtap.actors.protocol import CapturePlan, DeferredOps, RowRange, TensorInfo, space_of
from vlmtap.actors.worker.operations import Operations
from vlmtap.errors import NotFiniteError, TooLargeError
from vlmtap.taps.shapes import OpSizes
from vlmtap.types.catalog import BoundEdit, BoundTap
from vlmtap.types.record import Record
from vlmtap.types.request import Request

_POSITION_AND_PATCH_BYTES = 20

OnRanks = Callable[[DeferredOps], bytes]
"""Applies deferred operations on the ranks, and returns the float32 result."""


class RecordBuilder:
    """The replica's state for one attempt at a request.

    Send `capture_plan` to the ranks, `add` the rows that they return until none is `missing`, then call
    `record`.
    """

    def __init__(
        self,
        key: int,
        request: Request,
        taps: Sequence[BoundTap],
        layout: PromptLayout,
        skip_prefix_cache: bool = False,
        edits: Sequence[BoundEdit] = (),
        stages: int = 1,
        default_edits: bool = False,
    ) -> None:
        self._id, self._layout, self._new_tokens = request.id, layout, request.sampling.max_new_tokens
        self._columns = {tap.column.name: tap.column for tap in taps}
        context = SelectionContext(layout, f"{request.sampling.seed}:{request.id}", self._new_tokens, stages)
        self._tap_groups = group_taps(taps, context)
        self._accumulators = [
            accumulator for tap_group in self._tap_groups for accumulator in tap_group.accumulators
        ]
        specs = [accumulator.spec for accumulator in self._accumulators]
        firsts = [
            int(one.positions[0]) for one in self._accumulators if space_of(one.spec.points[0]) == "tokens"
        ]
        self._edited_points = {edit.point.name: edit.point for edit in edits}
        changes = edit_specs_for(edits, request.edit_settings.tensors, context, default_edits)
        self.capture_plan = CapturePlan(
            key, specs, min(firsts, default=None), skip_prefix_cache, *changes, two_way=layout.two_way
        )
        self.record_bytes = sum(map(self._record_bytes, self._tap_groups))
        """The largest size that the finished record can have."""
        self.feature_bytes = sum(
            max(_accumulated_bytes(one), self._record_bytes(one)) for one in self._tap_groups
        ) + max(map(self._merging_bytes, self._tap_groups), default=0)
        """The most bytes that the replica holds for it. Rows that the replica pools count unpooled."""
        self.scores_output = any(isinstance(tap_group, LogprobGroup) for tap_group in self._tap_groups)
        self.needs_ranks = any(map(_needs_ranks, self._tap_groups))
        """A deferred operation needs weights that only the ranks hold."""

    @property
    def needs_tower(self) -> bool:
        """Whether a tap or an edit lies before the decoder, so that the encoder cache must be bypassed."""
        points = [spec.points[0] for spec in self.capture_plan.specs] + [
            one.point for one in self.capture_plan.changes
        ]
        return any(space_of(point) != "tokens" for point in points)

    def add(self, tensor_info: TensorInfo, row_range: RowRange, values: np.ndarray) -> None:
        self._accumulators[row_range.spec].add(tensor_info, row_range, values)

    def missing(self, output_token_ids: Sequence[int]) -> list[str]:
        """Return the points whose rows have not all arrived, given the tokens that were generated."""
        return [
            point
            for tap_group in self._tap_groups
            for accumulator in tap_group.accumulators
            if (point := accumulator.missing(tap_group.end(len(output_token_ids))))
        ]

    def record(
        self,
        output_token_ids: list[int],
        output_text: str,
        logprobs: Sequence[float] = (),
        on_ranks: OnRanks | None = None,
    ) -> Record:
        """Apply the remaining operations to the collected rows, and return the record."""
        features = dict.fromkeys(self._columns)
        record = Record(
            self._id, self._columns, features, {}, {}, self._layout.token_ids, output_token_ids, output_text
        )
        record.frame_times = self._layout.frame_times
        for tap_group in self._tap_groups:
            column, new_tokens = tap_group.bound.column, len(output_token_ids)
            positions = tap_group.positions(new_tokens)
            if len(positions):
                values = _apply_deferred(
                    tap_group, tap_group.collect(positions, new_tokens, logprobs), on_ranks
                )
            elif column.one_row:
                continue
            else:
                values = torch.empty(len(tap_group.points), 0, column.width * (1 + column.has_indices))
            _store_values(record, tap_group, values)
            if not column.one_row:
                more = ((0, tap_group.generated(new_tokens)), (0, 0))
                patches = np.pad(self._layout.patches(tap_group.space), more, constant_values=NO_PATCH)
                names = [tap.column.name for tap in tap_group.taps]
                record.positions |= dict.fromkeys(names, torch.from_numpy(positions.astype(np.int32)))
                record.patches |= dict.fromkeys(names, torch.from_numpy(patches[positions]))
            for tap in tap_group.taps:
                apply_storage_ops(record, tap)
        return record

    def cost(self, op_sizes: OpSizes) -> int:
        """The estimated work of the taps' operations and of the edits, in multiply-adds."""
        of_taps = taps_cost(self._tap_groups, op_sizes, self._new_tokens)
        return of_taps + edits_cost(self.capture_plan, self._edited_points, op_sizes)

    def most_rows(self) -> dict[str, int]:
        """The number of rows in each column, if the request generates `max_new_tokens`."""
        return {
            tap.column.name: self._most_rows(tap_group)
            for tap_group in self._tap_groups
            for tap in tap_group.taps
        }

    def _most_rows(self, tap_group: TapGroup) -> int:
        rows = 1 if tap_group.bound.column.one_row else tap_group.row_count(self._new_tokens)
        return merged_count(rows, tap_group.bound.tap.merge_factor or 1)

    def _merging_bytes(self, tap_group: TapGroup) -> int:
        """The memory that `+mergeK` needs for one of the group's taps. Refuses too many rows."""
        if not tap_group.bound.tap.merge_factor:
            return 0
        if (rows := len(tap_group.positions(self._new_tokens))) > MOST_MERGED_ROWS:
            raise TooLargeError(
                f"tap '{tap_group.bound.column.tap}': +mergeK takes at most {MOST_MERGED_ROWS} rows, not "
                f"{rows}; select fewer, or have the processor scale the images down"
            )
        return merging_bytes(rows)

    def _record_bytes(self, tap_group: TapGroup) -> int:
        column = tap_group.bound.column
        row_bytes = column.width * (1 + column.has_indices) * getattr(torch, column.dtype).itemsize
        if tap_group.bound.tap.each_query:  # It has so many narrow rows that their places can outweigh them.
            row_bytes += _POSITION_AND_PATCH_BYTES
        return len(tap_group.taps) * self._most_rows(tap_group) * row_bytes


def _accumulated_bytes(tap_group: TapGroup) -> int:
    values = sum(math.prod(accumulator.shape) for accumulator in tap_group.accumulators)
    return values * getattr(torch, tap_group.bound.computed_dtype).itemsize


def _needs_ranks(tap_group: TapGroup) -> bool:
    return any(op.name in (*LAST_STAGE_OPS, "head") for op in tap_group.deferred_ops)


def _apply_deferred(tap_group: TapGroup, values: torch.Tensor, on_ranks: OnRanks | None) -> torch.Tensor:
    """Apply the group's deferred operations to `[points, rows, width]`, here or on the ranks."""
    if not tap_group.deferred_ops:
        return values
    column = tap_group.bound.column
    if not _needs_ranks(tap_group):
        return torch.stack(
            [
                Operations().run(tap_group.deferred_ops, rows, column.has_indices, rows.device)
                for rows in values
            ]
        )
    assert on_ranks is not None
    work = DeferredOps(
        tap_group.deferred_ops, column.has_indices, tuple(values.shape), values.float().numpy().tobytes()
    )
    result = torch.frombuffer(bytearray(on_ranks(work)), dtype=torch.float32)
    return result.view(len(values), -1, column.width * (1 + column.has_indices))


def _store_values(record: Record, tap_group: TapGroup, values: torch.Tensor) -> None:
    """Check that a group's values are finite, and store them in the record.

    `values` is `[points, rows, width]`. Top-k indices, if any, follow as further columns.
    """
    column, members = tap_group.bound.column, {point: n for n, point in enumerate(tap_group.points)}
    values, indices = values[..., : column.width], values[..., column.width :]
    if values.numel() and not all(map(math.isfinite, values.aminmax())):
        tap = next(tap for tap in tap_group.taps if not values[members[tap.point.name]].isfinite().all())
        raise NotFiniteError(f"the rows of {tap.column.tap} are not finite")
    if tap_group.bound.normalises:
        # The squares of large values overflow in float32, and the row would come out as zeros.
        values = torch.nn.functional.normalize(values.double(), dim=-1)
    features = _split_points(values.to(getattr(torch, tap_group.bound.computed_dtype)), column.one_row)
    record.features |= {tap.column.name: features[members[tap.point.name]] for tap in tap_group.taps}
    if column.has_indices:
        picked = _split_points(indices.view(torch.int32), column.one_row)
        record.indices |= {tap.column.name: picked[members[tap.point.name]] for tap in tap_group.taps}


def _split_points(values: torch.Tensor, one_row: bool) -> list[torch.Tensor]:
    """Split `[points, rows, width]` into one tensor for each point, each with its own storage object.

    `torch.save` of an ordinary view would write the whole tensor behind it.
    """
    if not values.numel():
        return list(values)
    values = values[:, 0] if one_row else values
    if not values[0].is_contiguous() or values.stride(-1) != 1:
        values = values.new_empty(values.shape).copy_(values)
    return [torch.from_numpy(member).view(values.dtype) for member in values.view(torch.uint8).numpy()]
