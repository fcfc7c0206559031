"""Gets one step's rows from the device to the host."""

from dataclasses import dataclass, field

import torch

from vlmtap.actors.protocol import Block, Fault, Parcel, Piece
from vlmtap.actors.rank import device


@dataclass
class _Stack:
    """The rows that several points have for the same pieces."""

    pieces: list[Piece]
    pooled: bool
    shard: int
    members: list[int] = field(default_factory=list)
    tensors: list[torch.Tensor] = field(default_factory=list)


class Packer:
    """Fills one parcel. Rows leave the device together, or sooner once they make up a slice."""

    def __init__(self) -> None:
        self._parcel = Parcel()
        self._open: dict[tuple[object, ...], _Stack] = {}
        self._doubts: list[tuple[torch.Tensor, list[Fault]]] = []
        self._bytes = 0

    def add(self, pieces: list[Piece], pooled: bool, member: int, shard: int, rows: torch.Tensor) -> None:
        """Points that give the very same list of pieces share a block."""
        if (likeness := (id(pieces), shard, rows.shape, rows.dtype)) not in self._open:
            self._open[likeness] = _Stack(pieces, pooled, shard)
        self._open[likeness].members.append(member)
        self._open[likeness].tensors.append(rows)
        self._bytes += rows.nbytes
        if self._bytes >= device.SLICE_BYTES:
            self._download()

    def fail(self, faults: list[Fault]) -> None:
        self._parcel.faults += faults

    def fail_if(self, condition: torch.Tensor, faults: list[Fault]) -> None:
        self._doubts.append((condition, faults))

    def close(self) -> Parcel:
        if self._open or self._doubts:
            self._download()
        return self._parcel

    def _download(self) -> None:
        parcel, start = self._parcel, 0
        tensors = [tensor for stack in self._open.values() for tensor in stack.tensors]
        # The transfers share a stream, so the last one's event stands for all.
        data, parcel.copied = device.download(tensors + [condition for condition, _ in self._doubts])
        for stack in self._open.values():
            rows = stack.tensors[0]
            form = (stack.shard, rows.shape[1], str(rows.dtype).removeprefix("torch."), len(parcel.data))
            stop = start + rows.nbytes * len(stack.tensors)
            parcel.blocks.append(Block(stack.pieces, stack.pooled, stack.members, *form, start, stop))
            start = stop
        parcel.doubts += [(data[at : at + 1], faults) for at, (_, faults) in enumerate(self._doubts, start)]
        parcel.data.append(data)
        self._open, self._doubts, self._bytes = {}, [], 0
