"""What one rank sends after one step, and how it gets from the device to the host."""

from dataclasses import dataclass, field

import torch

from vlmtap.actors.capture.device import download
from vlmtap.actors.capture.messages import Fault, Piece


@dataclass
class Parcel:
    """A fault voids its request's pieces."""

    pieces: list[Piece] = field(default_factory=list)
    tensors: list[torch.Tensor] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    copied: torch.cuda.Event | None = None
    """Fires once the tensors have left the GPU."""
    doubts: list[tuple[torch.Tensor, list[Fault]]] = field(default_factory=list)
    """Faults that hold if their tensor is true."""

    def settle(self) -> None:
        """Wait for the device. This must not run on the engine's thread."""
        if self.copied is not None:
            self.copied.synchronize()
        self.faults += [fault for condition, faults in self.doubts if condition for fault in faults]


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
