"""Takes the wanted rows out of a batch, on the device, while the model runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import torch

from vlmtap.actors.capture.device import download, upload
from vlmtap.actors.capture.ledger import Cut, Ledger, Segment
from vlmtap.actors.capture.messages import Fault, Piece, Space


@dataclass
class Parcel:
    """What one rank sends after one step."""

    pieces: list[Piece] = field(default_factory=list)
    tensors: list[torch.Tensor] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    copied: torch.cuda.Event | None = None
    """Fires once the tensors have left the GPU."""


@dataclass
class _Watch:
    """One point during one batch. A tower may show its rows over several calls."""

    cuts: list[Cut]
    rows: np.ndarray
    expected: int
    per_token: bool
    seen: int = 0
    calls: list[tuple[np.ndarray, torch.Tensor]] = field(default_factory=list)


class Recorder:
    def __init__(self, shards: dict[str, int], send: Callable[[Parcel], None]) -> None:
        """`shards` has the points that this rank reports, each with its place among the point's shards."""
        self.ledger = Ledger(shards)
        self._shards = shards
        self._send = send
        self._watches: dict[str, _Watch] = {}
        self._parcel = Parcel()
        self._blocks: list[tuple[torch.Tensor, list[int]]] = []
        """Rows on the device, and how many of them go with each of the parcel's pieces in turn."""
        self._indices: dict[bytes, torch.Tensor] = {}

    @contextmanager
    def step(self) -> Iterator[None]:
        """Send what was recorded inside."""
        try:
            yield
            for point, watch in self._watches.items():
                self._pack(point, watch)
        finally:
            parcel, blocks = self._parcel, self._blocks
            self._parcel, self._blocks, self._watches, self._indices = Parcel(), [], {}, {}
        on_host, parcel.copied = download([rows for rows, _ in blocks])
        for rows, (_, sizes) in zip(on_host, blocks, strict=True):
            parcel.tensors += rows.split(sizes)
        if parcel.pieces or parcel.faults:
            self._send(parcel)

    def expect(self, space: Space, segments: Sequence[Segment]) -> None:
        """Announce the next flat batch of one space."""
        cuts, faults = self.ledger.cut(space, segments)
        self._parcel.faults += faults
        for point, point_cuts in cuts.items():
            point_cuts.sort(key=lambda cut: cut.pool or "")
            rows = np.concatenate([cut.rows for cut in point_cuts])
            expected = sum(segment.count for segment in segments)
            self._watches[point] = _Watch(point_cuts, rows, expected, per_token=space == "tokens")

    def settle_images(self) -> None:
        """End the tower's batch, since one step may run several."""
        for point in [point for point, watch in self._watches.items() if not watch.per_token]:
            self._pack(point, self._watches.pop(point))

    def wants(self, point: str) -> bool:
        return point in self._watches

    def record(self, point: str, *terms: torch.Tensor) -> None:
        """Copy the wanted rows of the sum of `terms`, since the next kernel may overwrite them."""
        watch = self._watches[point]
        flat = [term.flatten(0, -2) for term in terms]
        local = watch.rows - watch.seen
        here = np.flatnonzero((local >= 0) & (local < len(flat[0])))
        index = self._index(local[here], flat[0].device)
        taken = flat[0].index_select(0, index)
        for term in flat[1:]:
            taken += term.index_select(0, index)
        watch.calls.append((here, taken))
        watch.seen += len(flat[0])

    def fail(self, cause: str, prefix: str = "") -> None:
        """Fail every request to which this step owes rows of a point whose name starts with `prefix`."""
        for point in [point for point in self._watches if point.startswith(prefix)]:
            self._parcel.faults += [Fault(cut.key, cause) for cut in self._watches.pop(point).cuts]

    def _pack(self, point: str, watch: _Watch) -> None:
        padded = watch.per_token and len(watch.calls) == 1 and watch.seen > watch.expected
        if watch.seen != watch.expected and not padded:
            cause = f"{point} showed {watch.seen} rows for a batch of {watch.expected}"
            self._parcel.faults += [Fault(cut.key, cause) for cut in watch.cuts]
            return
        taken = watch.calls[0][1]
        if len(watch.calls) > 1:
            order = np.argsort(np.concatenate([here for here, _ in watch.calls]))
            taken = torch.cat([rows for _, rows in watch.calls])[self._index(order, taken.device)]

        # Cuts are sorted by pool, so each kind is one run of rows, and one kernel for all requests.
        runs = [(pool, list(cuts)) for pool, cuts in groupby(watch.cuts, lambda cut: cut.pool)]
        for (pool, cuts), rows in zip(runs, taken.split([_count(cuts) for _, cuts in runs]), strict=True):
            sizes = [len(cut.rows) for cut in cuts]
            if pool:
                lengths = self._index(np.array(sizes), rows.device)
                reduce = "sum" if pool == "mean" else "max"
                rows = torch.segment_reduce(rows.float(), reduce, lengths=lengths, unsafe=True)
                sizes = [1] * len(cuts)
            self._blocks.append((rows, sizes))
            form = (self._shards[point], rows.shape[1], str(rows.dtype).removeprefix("torch."))
            self._parcel.pieces += [Piece(cut.key, cut.want, cut.first, len(cut.rows), *form) for cut in cuts]

    def _index(self, index: np.ndarray, device: torch.device) -> torch.Tensor:
        """The layers of a range want the same rows, so a step uploads each index once."""
        if (key := index.tobytes()) not in self._indices:
            self._indices[key] = upload(index, device)
        return self._indices[key]


def _count(cuts: list[Cut]) -> int:
    return sum(len(cut.rows) for cut in cuts)
