"""Takes the wanted rows out of a batch, on the device, while the model runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch

from vlmtap.actors.protocol import Fault, Parcel, Piece, Space
from vlmtap.actors.rank.device import upload
from vlmtap.actors.rank.ledger import Cut, Ledger, Segment
from vlmtap.actors.rank.packer import Packer
from vlmtap.taps import Pool

SLICE_BYTES = 32 << 20
"""Rows are taken, pooled and moved off the device about this many bytes at a time."""

PEAK_BYTES = 8 * SLICE_BYTES
"""What a step needs on the device: three slices to add and pool, two that wait, and their packed copies."""


@dataclass(frozen=True)
class _Run:
    """A point's cuts that have one kind of pool, end to end, so that one kernel serves all requests."""

    pool: Pool | None
    cuts: list[Cut]
    rows: np.ndarray
    starts: np.ndarray
    """Where each cut starts in `rows`."""

    @classmethod
    def of(cls, pool: Pool | None, cuts: list[Cut]) -> "_Run":
        starts = np.cumsum([0, *(len(cut.rows) for cut in cuts[:-1])])
        return cls(pool, cuts, np.concatenate([cut.rows for cut in cuts]), starts)


@dataclass
class _Watch:
    """One point during one batch. A tower may show its rows over several calls."""

    runs: list[_Run]
    expected: int
    per_token: bool
    seen: int = 0
    calls: int = 0

    def faults(self, cause: str) -> list[Fault]:
        return [Fault(cut.key, cause) for run in self.runs for cut in run.cuts]


class Recorder:
    def __init__(self, shards: dict[str, int], send: Callable[[Parcel], None]) -> None:
        """`shards` has the points that this rank reports, each with its place among the point's shards."""
        self.ledger = Ledger(shards)
        self._shards = shards
        self._send = send
        self._watches: dict[str, _Watch] = {}
        self._packer = Packer(SLICE_BYTES)
        self._indices: dict[bytes, torch.Tensor] = {}

    @contextmanager
    def step(self) -> Iterator[None]:
        """Send what was recorded inside."""
        try:
            yield
            for point, watch in self._watches.items():
                self._check_count(point, watch)
        finally:
            packer = self._packer
            self._packer, self._watches, self._indices = Packer(SLICE_BYTES), {}, {}
        parcel = packer.close()
        if parcel.pieces or parcel.faults:
            self._send(parcel)

    def expect(self, space: Space, segments: Sequence[Segment]) -> None:
        """Announce the next flat batch of one space."""
        cuts, faults = self.ledger.cut(space, segments)
        self._packer.fail(faults)
        expected = sum(segment.count for segment in segments)
        for point, point_cuts in cuts.items():
            point_cuts.sort(key=lambda cut: cut.pool or "")
            runs = [_Run.of(pool, list(alike)) for pool, alike in groupby(point_cuts, lambda cut: cut.pool)]
            self._watches[point] = _Watch(runs, expected, per_token=space == "tokens")

    def settle_images(self) -> None:
        """End the tower's batch, since one step may run several."""
        for point in [point for point, watch in self._watches.items() if not watch.per_token]:
            self._check_count(point, self._watches.pop(point))

    def wants(self, point: str) -> bool:
        return point in self._watches

    def wanted(self, prefix: str) -> list[str]:
        """The points whose name starts with `prefix`, of which this step owes rows."""
        return [point for point in self._watches if point.startswith(prefix)]

    def record(self, point: str, *terms: torch.Tensor) -> None:
        """Copy or pool the wanted rows of the sum of `terms`, since the next kernel may overwrite them."""
        watch = self._watches[point]
        flat = [term.flatten(0, -2) for term in terms]
        count, width = flat[0].shape
        at_once = max(SLICE_BYTES // (width * torch.float32.itemsize), 1)
        for run in watch.runs:
            local = run.rows - watch.seen
            here = np.flatnonzero((local >= 0) & (local < count))
            for start in range(0, len(here), at_once):
                places = here[start : start + at_once]
                self._pack(point, run, places, self._take(flat, local[places]))
        watch.seen += count
        watch.calls += 1

    def fail(self, cause: str, point: str) -> None:
        """Fail every request to which this step owes rows of `point`."""
        self._packer.fail(self._watches.pop(point).faults(cause))

    def fail_if(self, condition: torch.Tensor, cause: str, points: Sequence[str]) -> None:
        """The same, on a condition that is read only once it has left the device with the rows."""
        faults = [fault for point in points for fault in self._watches[point].faults(cause)]
        self._packer.fail_if(condition, faults)

    def _take(self, terms: list[torch.Tensor], rows: np.ndarray) -> torch.Tensor:
        index = self._index(rows, terms[0].device)
        taken = terms[0].index_select(0, index)
        for term in terms[1:]:
            taken += term.index_select(0, index)
        return taken

    def _pack(self, point: str, run: _Run, places: np.ndarray, rows: torch.Tensor) -> None:
        """`places` say where `rows` are in the run. A cut's rows ascend, so they come in its own order."""
        bounds = places.searchsorted(np.append(run.starts, len(run.rows)))
        owners = np.flatnonzero(counts := np.diff(bounds))
        counts, skipped = counts[owners], places[bounds[owners]] - run.starts[owners]
        if run.pool:
            reduce = "sum" if run.pool == "mean" else "max"
            lengths = self._index(counts, rows.device)
            rows = torch.segment_reduce(rows.float(), reduce, lengths=lengths, unsafe=True)
        form = (self._shards[point], rows.shape[1], str(rows.dtype).removeprefix("torch."))
        pieces = [
            Piece(cut.key, cut.want, cut.first + before, count, *form)
            for owner, before, count in zip(owners.tolist(), skipped.tolist(), counts.tolist(), strict=True)
            for cut in [run.cuts[owner]]
        ]
        self._packer.add(pieces, rows, [1 if run.pool else piece.count for piece in pieces])

    def _check_count(self, point: str, watch: _Watch) -> None:
        padded = watch.per_token and watch.calls == 1 and watch.seen > watch.expected
        if watch.seen != watch.expected and not padded:
            cause = f"{point} showed {watch.seen} rows for a batch of {watch.expected}"
            self._packer.fail(watch.faults(cause))

    def _index(self, index: np.ndarray, device: torch.device) -> torch.Tensor:
        """The layers of a range want the same rows, so a step uploads each index once."""
        if (key := index.tobytes()) not in self._indices:
            self._indices[key] = upload(index, device)
        return self._indices[key]
