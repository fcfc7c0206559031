"""Takes the wanted rows out of a batch and computes on them, on the device, while the model runs."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from vlmtap.actors.families.table import Terms
from vlmtap.actors.protocol import Fault, Order, Parcel, Piece, Space
from vlmtap.actors.rank import attention
from vlmtap.actors.rank.device import Uploads, rows_at_once
from vlmtap.actors.rank.editor import Editor
from vlmtap.actors.rank.ledger import Form, Ledger, Segment, Share
from vlmtap.actors.rank.operations import Operations
from vlmtap.actors.rank.packer import Packer
from vlmtap.actors.rank.runs import Part, Run
from vlmtap.actors.rank.watch import Watch
from vlmtap.taps import Op

_SCORING = (Op("logits"),)


@dataclass
class _Due(Watch):
    runs: list[Run] = field(default_factory=list)

    def faults(self, cause: str) -> list[Fault]:
        return [Fault(cut.debt.key, cause) for run in self.runs for cut in run.cuts]


class Recorder:
    def __init__(
        self,
        shares: Mapping[str, Share],
        send: Callable[[Parcel], None],
        operations: Operations | None = None,
        editor: Editor | None = None,
        attention_at: Callable[[str], attention.AttentionLayer] | None = None,
    ) -> None:
        """`shares` has the points that this rank holds."""
        self.ledger, self.editor = Ledger(shares), Editor() if editor is None else editor
        self._shares, self._send = shares, send
        self._operations, self._attention_at = operations or Operations(), attention_at
        self._due: dict[str, _Due] = {}
        self._packer = Packer()
        self._uploads = Uploads()

    def open(self, order: Order) -> None:
        self.ledger.open(order)
        self.editor.open(order)

    def close(self, key: int) -> None:
        self.ledger.close(key)
        self.editor.close(key)

    @contextmanager
    def step(self) -> Iterator[None]:
        """Send what was recorded inside."""
        try:
            yield
            self._settle(per_token=True)
            self._settle(per_token=False)
        finally:
            packer = self._packer
            self._packer, self._due, self._uploads = Packer(), {}, Uploads()
        parcel = packer.close()
        if parcel.blocks or parcel.faults:
            self._send(parcel)

    def expect(self, space: Space, segments: Sequence[Segment]) -> None:
        """Announce the next flat batch of one space."""
        self.editor.expect(space, segments)
        cuts, faults = self.ledger.cut(space, segments)
        self._packer.fail(faults)
        expected = sum(segment.count for segment in segments)
        for form, alike in cuts.items():
            run = Run(form, alike)
            for point in form.members:
                self._due.setdefault(point, _Due(expected, per_token=space == "tokens")).runs.append(run)

    def settle_images(self) -> None:
        """End the tower's batch, since one step may run several."""
        self._settle(per_token=False)

    def wants(self, point: str) -> bool:
        return point in self._due

    def wanted(self, prefix: str) -> list[str]:
        """The points whose name starts with `prefix`, of which this step owes rows."""
        return [point for point in self._due if point.startswith(prefix)]

    def observe(self, point: str, read: Callable[[Any], Terms], values: object) -> None:
        """Record what `read` finds. After an error the step's requests fail, and the engine lives."""
        try:
            self.record(point, *read(values))
        except Exception as error:
            if any(run.form.collective for run in self._due[point].runs):
                raise  # The other ranks would wait for this one for ever.
            logging.getLogger(__name__).exception("capturing %s failed", point)
            self.fail(f"capturing {point} failed: {error!r}", point)

    def record(self, point: str, *terms: torch.Tensor) -> None:
        """Work on the wanted rows of the sum of `terms` now, since the next kernel may overwrite them."""
        due = self._due[point]
        flat = [term.flatten(0, -2) for term in terms]
        count, width = flat[0].shape
        groups: dict[object, list[Run]] = {}
        for run in due.runs:
            groups.setdefault(run.sharing_key, []).append(run)
        for runs in groups.values():
            at_once = rows_at_once(max(self._widest(point, run, width) for run in runs))
            for parts in zip(*(run.parts(due.seen, count, at_once) for run in runs), strict=True):
                projected = self._project(point, runs[0], self._take(flat, parts[0].rows))
                for run, part in zip(runs, parts, strict=True):
                    rows = self._compute(point, run, part, projected)
                    if run.form.pool:
                        self._pool(point, run.form, part, rows)
                    else:
                        self._pack(point, run.form, part.pieces, rows)
        due.saw(count)

    def fail(self, cause: str, point: str) -> None:
        """Fail every request to which this step owes rows of `point`."""
        self._packer.fail(self._due.pop(point).faults(cause))

    def fail_if(self, condition: torch.Tensor, cause: str, points: Sequence[str]) -> None:
        """The same, on a condition that is read only once it has left the device with the rows."""
        self._packer.fail_if(
            condition, [fault for point in points for fault in self._due[point].faults(cause)]
        )

    def _widest(self, point: str, run: Run, width: int) -> int:
        form = run.form
        if form.keys:
            return max(width, self._layer(point).heads * max(run.longest, form.keys))
        width *= self._shares[point].shards if form.joins else 1
        return self._operations.widest(_SCORING if form.scores else form.before, width)

    def _layer(self, point: str) -> attention.AttentionLayer:
        assert self._attention_at is not None, "this rank has no attention layers"
        return self._attention_at(point)

    def _take(self, terms: list[torch.Tensor], rows: np.ndarray) -> torch.Tensor:
        index = self._uploads.of(rows, terms[0].device)
        taken = terms[0].index_select(0, index)
        for term in terms[1:]:
            taken += term.index_select(0, index)
        return taken

    def _project(self, point: str, run: Run, rows: torch.Tensor) -> torch.Tensor:
        if run.form.joins:  # Neighbours may hold the same columns.
            joined = self._operations.join(rows.float())
            rows = joined.unflatten(1, (self._shares[point].shards, -1, rows.shape[1]))[:, :, 0].flatten(1)
        return self._operations.apply(run.projection, rows)

    def _compute(self, point: str, run: Run, part: Part, rows: torch.Tensor) -> torch.Tensor:
        """The rest of the work on rows that `_project` gave."""
        form = run.form
        if form.keys:
            return attention.weights(self._layer(point), rows, part, self._uploads)
        if form.scores:
            return self._operations.score(rows, self._uploads.of(part.targets, rows.device))
        return self._operations.apply(
            form.before[len(run.projection) :], rows, form.indexed and not form.pool
        )

    def _pool(self, point: str, form: Form, part: Part, rows: torch.Tensor) -> None:
        counts, largest = self._uploads.of(part.counts, rows.device), form.pool == "max"
        pools = torch.segment_reduce(rows.float(), "max" if largest else "sum", lengths=counts, unsafe=True)
        for place in part.partial:
            debt, piece = part.debts[place], part.pieces[place]
            earlier, held = debt.pools.pop(point, (None, 0))
            if held != piece.first:
                self._packer.fail([Fault(debt.key, f"{point}: row {piece.first} came where {held} was due")])
            if earlier is not None:
                pools[place] = torch.maximum(pools[place], earlier) if largest else pools[place] + earlier
            if held + piece.count < len(debt.positions):
                debt.pools[point] = pools[place].clone(), held + piece.count
        for places, pieces in part.ended(rows_at_once(self._operations.widest(form.after, rows.shape[1]))):
            done = pools if len(places) == len(pools) else pools[self._uploads.of(places, rows.device)]
            if form.pool == "mean":
                done = done / self._uploads.of(part.totals[places], rows.device)[:, None]
            self._pack(point, form, pieces, self._operations.apply(form.after, done, form.indexed))

    def _pack(self, point: str, form: Form, pieces: list[Piece], rows: torch.Tensor) -> None:
        share = self._shares[point]
        if share.reports and not (form.joins and share.shard):
            self._packer.add(pieces, form.pool is not None, form.members[point], share.shard, rows)

    def _settle(self, per_token: bool) -> None:
        self._packer.fail(self.editor.settle(per_token))
        for point in [point for point, due in self._due.items() if due.per_token == per_token]:
            if cause := self._due[point].miscount(point):
                self._packer.fail(self._due[point].faults(cause))
            del self._due[point]
