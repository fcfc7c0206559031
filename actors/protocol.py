"""What travels between a replica and its ranks."""

from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
import torch

from vlmtap.taps import Pool

Space = Literal["tokens", "vision", "projector", "image_embeds"]
"""What a point's positions count: decoder tokens, or one kind of row over the request's images."""

IMAGE_SPACES: tuple[Space, ...] = ("vision", "projector", "image_embeds")


def space_of(point: str) -> Space:
    stem = point.partition(".")[0]
    return next((space for space in IMAGE_SPACES if space == stem), "tokens")


class Want(msgspec.Struct, frozen=True, array_like=True):
    point: str
    row_set: int
    """An index into the order's `row_sets`, which the taps of a range of layers share."""
    pool: Pool | None


class Order(msgspec.Struct, frozen=True, array_like=True):
    """The rows that the ranks owe one request."""

    key: int
    row_sets: list[bytes]
    """Ascending int64 positions."""
    wants: list[Want]
    first_token: int | None
    """The first decoder position wanted. The prefix cache may cover only what lies before it."""
    afresh: bool = False
    """The prefix cache must not be trusted for this prompt."""


class Piece(msgspec.Struct, frozen=True, array_like=True):
    """Describes `count` consecutive rows of a want, from row `first` on, or their partial pool."""

    key: int
    want: int
    first: int
    count: int
    shard: int
    """The place of these columns among the point's shards, in checkpoint order."""
    width: int
    dtype: str


class Fault(msgspec.Struct, frozen=True, array_like=True):
    key: int
    cause: str


_HEADER = msgspec.msgpack.Decoder(tuple[list[Piece], list[Fault]])


@dataclass
class Parcel:
    """What one rank sends after one step. A fault voids its request's pieces."""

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

    def frames(self) -> list[Any]:
        self.settle()
        header = msgspec.msgpack.encode((self.pieces, self.faults))
        return [header, *(tensor.view(torch.uint8).numpy() for tensor in self.tensors)]

    @classmethod
    def from_frames(cls, header: memoryview, *buffers: memoryview) -> "Parcel":
        pieces, faults = _HEADER.decode(header)
        tensors = [
            torch.frombuffer(buffer, dtype=getattr(torch, piece.dtype)).view(-1, piece.width)
            for piece, buffer in zip(pieces, buffers, strict=True)
        ]
        return cls(pieces, tensors, faults)


class RankReport(msgspec.Struct, frozen=True):
    """What `vlmtap doctor` asks of each rank."""

    device: str
    peak_bytes: int
    budget_bytes: int
    step_tokens: int
    """The most tokens in one step."""
    graph_sizes: list[int]
    """The step lengths for which a graph is replayed. Shorter steps are padded to one."""
    syncs: dict[str, int]
    """How often a step waited for the GPU, by line of code."""
