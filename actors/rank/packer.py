"""Gets one step's rows from the device to the host."""

import torch

from vlmtap.actors.protocol import Fault, Parcel, Piece
from vlmtap.actors.rank.device import download


class Packer:
    """Fills one parcel. Rows leave the device together, or sooner once they make up `most_bytes`."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._parcel = Parcel()
        self._blocks: list[tuple[torch.Tensor, list[int]]] = []
        self._doubts: list[tuple[torch.Tensor, list[Fault]]] = []
        self._bytes = 0

    def add(self, pieces: list[Piece], rows: torch.Tensor, sizes: list[int]) -> None:
        """`sizes` say how many of `rows` go with each piece in turn."""
        self._parcel.pieces += pieces
        self._blocks.append((rows, sizes))
        self._bytes += rows.nbytes
        if self._bytes >= self._most_bytes:
            self._download()

    def fail(self, faults: list[Fault]) -> None:
        self._parcel.faults += faults

    def fail_if(self, condition: torch.Tensor, faults: list[Fault]) -> None:
        self._doubts.append((condition.reshape(1), faults))

    def close(self) -> Parcel:
        if self._blocks or self._doubts:
            self._download()
        return self._parcel

    def _download(self) -> None:
        # The transfers share a stream, so the last one's event stands for all.
        on_host, self._parcel.copied = download([tensor for tensor, _ in (*self._blocks, *self._doubts)])
        arrived = iter(on_host)
        for _, sizes in self._blocks:
            self._parcel.tensors += next(arrived).split(sizes)
        self._parcel.doubts += [(next(arrived), faults) for _, faults in self._doubts]
        self._blocks, self._doubts, self._bytes = [], [], 0
