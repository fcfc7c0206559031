"""Selects the wanted rows of each batch and applies their operations, on the device, as the model runs."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from vlmtap.actors.families.table import Terms
from vlmtap.actors.families.tower_attention import TowerAttention
from vlmtap.actors.protocol import CaptureFailure, CapturePlan, RowRange, Space, StepOutput
from vlmtap.actors.worker import attention
from vlmtap.actors.worker.device import UploadCache, rows_at_once
from vlmtap.actors.worker.editor import Editor
from vlmtap.actors.worker.knockout import Knockout
from vlmtap.actors.worker.operations import Operations
from vlmtap.actors.worker.outputs import OutputPacker
from vlmtap.actors.worker.slice_batch import SliceBatch, SliceChunk
from vlmtap.actors.worker.tower_attention import tower_weights
from vlmtap.actors.worker.tracker import BatchSegment, CaptureTracker, ColumnShard, RowCounter, SliceKind
from vlmtap.taps.parser import Op

_SCORING = (Op("logits"),)


@dataclass
class _PointCaptures(RowCounter):
    """The rows to capture at one point in the current batch."""

    batches: list[SliceBatch] = field(default_factory=list)

    def failures(self, cause: str) -> list[CaptureFailure]:
        return [
            CaptureFailure(step_slice.capture.key, cause)
            for batch in self.batches
            for step_slice in batch.step_slices
        ]


class Recorder:
    """Captures rows on one rank.

    `open` and `close` bracket a request. Inside each `step`, `expect` announces a batch's layout, and then
    the hooks call `observe` for each point that `is_active`.
    """

    def __init__(
        self,
        column_shards: Mapping[str, ColumnShard],
        send: Callable[[StepOutput], None],
        operations: Operations | None = None,
        editor: Editor | None = None,
        attention_at: Callable[[str], attention.AttentionLayer] | None = None,
    ) -> None:
        """`column_shards` has an entry for each point that this rank holds."""
        self.tracker, self.editor = CaptureTracker(column_shards), Editor() if editor is None else editor
        self.knockout = Knockout(column_shards, attention_at)
        self._column_shards, self._send = column_shards, send
        self._operations, self._attention_at = operations or Operations(), attention_at
        self._active: dict[str, _PointCaptures] = {}
        self._packer = OutputPacker()
        self._uploads = UploadCache()

    def open(self, capture_plan: CapturePlan) -> None:
        self.tracker.open(capture_plan)
        self.editor.open(capture_plan)
        self.knockout.open(capture_plan)

    def close(self, key: int) -> None:
        self.tracker.close(key)
        self.editor.close(key)
        self.knockout.close(key)

    @contextmanager
    def step(self) -> Iterator[None]:
        """Wrap one engine step, and send what was recorded when it ends."""
        try:
            yield
            self._check_row_counts(per_token=True)
            self._check_row_counts(per_token=False)
        finally:
            packer = self._packer
            self._packer, self._active, self._uploads = OutputPacker(), {}, UploadCache()
        step_output = packer.close()
        if step_output.tensor_infos or step_output.failures:
            self._send(step_output)

    def expect(self, space: Space, segments: Sequence[BatchSegment]) -> None:
        """Announce the layout of the next batch in `space`, and work out which of its rows to capture."""
        self.editor.expect(space, segments)
        if space == "tokens":
            self.knockout.expect(segments)
        step_slices, failures = self.tracker.take_slices(space, segments)
        self._packer.fail(failures)
        expected = sum(segment.count for segment in segments)
        for kind, alike in step_slices.items():
            batch = SliceBatch(kind, alike)
            for point in kind.members:
                self._active.setdefault(
                    point, _PointCaptures(expected, per_token=space == "tokens")
                ).batches.append(batch)

    def finish_image_batch(self) -> None:
        """End one batch of the tower. A step may run several."""
        self._check_row_counts(per_token=False)

    def is_active(self, point: str) -> bool:
        """Whether any row of this point is to be captured in the current batch."""
        return point in self._active

    def wanted(self, prefix: str) -> list[str]:
        """Return the active points whose names start with `prefix`."""
        return [point for point in self._active if point.startswith(prefix)]

    def observe(self, point: str, read: Callable[[Any], Terms], values: object) -> None:
        """Record `read(values)`. An error fails the requests that tap this point, and the engine goes on."""
        with self._failing_requests(point):
            self.record(point, *read(values))

    def observe_tower_attention(self, point: str, read: Callable[[], TowerAttention]) -> None:
        """Like `observe`, for the attention weights of one call of a tower block."""
        with self._failing_requests(point):
            active, call = self._active[point], read()
            (count, heads, _), longest = call.queries.shape, int(np.diff(call.bounds).max())
            for batch in active.batches:
                at_once = rows_at_once(heads * max(longest, batch.kind.keys))
                for chunk in batch.chunks(active.seen, count, at_once):
                    self._deliver(point, batch.kind, chunk, tower_weights(call, chunk, batch.kind.keys))
            active.saw(count)

    def record(self, point: str, *terms: torch.Tensor) -> None:
        """Capture the wanted rows of the sum of `terms`, each of which is `[..., width]`.

        This cannot wait until the end of the step, since the next kernel may overwrite the tensors.
        """
        active = self._active[point]
        flat = [term.flatten(0, -2) for term in terms]
        count, width = flat[0].shape
        groups: dict[object, list[SliceBatch]] = {}
        for batch in active.batches:
            groups.setdefault(batch.sharing_key, []).append(batch)
        for batches in groups.values():
            at_once = rows_at_once(max(self._widest(point, batch, width) for batch in batches))
            for chunks in zip(*(batch.chunks(active.seen, count, at_once) for batch in batches), strict=True):
                projected = self._project(point, batches[0], self._take(flat, chunks[0].rows))
                for batch, chunk in zip(batches, chunks, strict=True):
                    self._deliver(point, batch.kind, chunk, self._compute(point, batch, chunk, projected))
        active.saw(count)

    def fail(self, cause: str, point: str) -> None:
        """Fail every request that captures rows of `point` in this batch."""
        self._packer.fail(self._active.pop(point).failures(cause))

    def fail_if(self, condition: torch.Tensor, cause: str, points: Sequence[str]) -> None:
        """Like `fail`, but only if `condition` is true.

        It is read after it has left the device with the rows.
        """
        self._packer.fail_if(
            condition, [failure for point in points for failure in self._active[point].failures(cause)]
        )

    @contextmanager
    def _failing_requests(self, point: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if any(batch.kind.collective for batch in self._active[point].batches):
                raise  # The other ranks would wait for this one for ever.
            logging.getLogger(__name__).exception("capturing %s failed", point)
            self.fail(f"capturing {point} failed: {error!r}", point)

    def _deliver(self, point: str, kind: SliceKind, chunk: SliceChunk, rows: torch.Tensor) -> None:
        if kind.pool:
            self._pool(point, kind, chunk, rows)
        else:
            self._pack(point, kind, chunk.row_ranges, rows)

    def _widest(self, point: str, batch: SliceBatch, width: int) -> int:
        kind = batch.kind
        if kind.keys:
            return max(width, self._layer(point).heads * max(batch.longest, kind.keys))
        width *= self._column_shards[point].shards if kind.joins else 1
        return self._operations.widest(_SCORING if kind.scores else kind.before, width)

    def _layer(self, point: str) -> attention.AttentionLayer:
        assert self._attention_at is not None, "this rank has no attention layers"
        return self._attention_at(point)

    def _take(self, terms: list[torch.Tensor], rows: np.ndarray) -> torch.Tensor:
        """Copy `rows` out of each term, and return their sum."""
        index = self._uploads.of(rows, terms[0].device)
        taken = terms[0].index_select(0, index)
        for term in terms[1:]:
            taken += term.index_select(0, index)
        return taken

    def _project(self, point: str, batch: SliceBatch, rows: torch.Tensor) -> torch.Tensor:
        """Gather the ranks' columns if whole rows are needed, then apply the batch's projection."""
        if batch.kind.joins:  # Adjacent ranks may hold the same shard, so keep one copy of each.
            joined = self._operations.join(rows.float())
            rows = joined.unflatten(1, (self._column_shards[point].shards, -1, rows.shape[1]))[
                :, :, 0
            ].flatten(1)
        return self._operations.apply(batch.projection, rows)

    def _compute(self, point: str, batch: SliceBatch, chunk: SliceChunk, rows: torch.Tensor) -> torch.Tensor:
        """Apply the operations between projection and pool, or compute attention weights or scores."""
        kind = batch.kind
        if kind.keys:
            layer = self._layer(point)
            hidden = partial(self.knockout.hidden, point, layer.heads)
            return attention.weights(layer, rows, chunk, self._uploads, hidden)
        if kind.scores:
            return self._operations.score(rows, self._uploads.of(chunk.targets, rows.device))
        return self._operations.apply(
            kind.before[len(batch.projection) :], rows, kind.indexed and not kind.pool
        )

    def _pool(self, point: str, kind: SliceKind, chunk: SliceChunk, rows: torch.Tensor) -> None:
        """Pool each request's rows. Pack the finished pools, and carry the others to the next chunk."""
        counts, largest = self._uploads.of(chunk.counts, rows.device), kind.pool == "max"
        pools = torch.segment_reduce(rows.float(), "max" if largest else "sum", lengths=counts, unsafe=True)
        for index in chunk.partial:
            capture, row_range = chunk.captures[index], chunk.row_ranges[index]
            earlier, held = capture.pools.pop(point, (None, 0))
            if held != row_range.first:
                self._packer.fail(
                    [CaptureFailure(capture.key, f"{point}: row {row_range.first} came where {held} was due")]
                )
            if earlier is not None:
                pools[index] = torch.maximum(pools[index], earlier) if largest else pools[index] + earlier
            if held + row_range.count < len(capture.positions):
                capture.pools[point] = pools[index].clone(), held + row_range.count
        for indices, row_ranges in chunk.ended(
            rows_at_once(self._operations.widest(kind.after, rows.shape[1]))
        ):
            done = pools if len(indices) == len(pools) else pools[self._uploads.of(indices, rows.device)]
            if kind.pool == "mean":
                done = done / self._uploads.of(chunk.totals[indices], rows.device)[:, None]
            self._pack(point, kind, row_ranges, self._operations.apply(kind.after, done, kind.indexed))

    def _pack(self, point: str, kind: SliceKind, row_ranges: list[RowRange], rows: torch.Tensor) -> None:
        """Queue rows for sending, unless another rank sends the same values."""
        column_shard = self._column_shards[point]
        if column_shard.reports and not (kind.joins and column_shard.shard):
            self._packer.add(row_ranges, kind.pool is not None, kind.members[point], column_shard.shard, rows)

    def _check_row_counts(self, per_token: bool) -> None:
        """End a batch. Fail the requests of each point whose hook saw an unexpected number of rows."""
        self._packer.fail(self.editor.check_row_counts(per_token) + self.knockout.check_row_counts(per_token))
        for point in [point for point, active in self._active.items() if active.per_token == per_token]:
            if cause := self._active[point].miscount(point):
                self._packer.fail(self._active[point].failures(cause))
            del self._active[point]
