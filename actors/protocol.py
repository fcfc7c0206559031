"""What travels between a replica and its ranks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
import numpy as np
import torch

from vlmtap.taps.parser import Op

Space = Literal["tokens", "vision", "projector", "image_embeds"]
"""What a point's positions count: decoder tokens, or one kind of row over the request's images."""

Span = tuple[int, int]
"""A first position, and the one after the last."""

IMAGE_SPACES: tuple[Space, ...] = ("vision", "projector", "image_embeds")


def space_of(point: str) -> Space:
    stem = point.partition(".")[0]
    return next((space for space in IMAGE_SPACES if space == stem), "tokens")


class CaptureSpec(msgspec.Struct, frozen=True, array_like=True):
    """The same rows of several points that are alike, such as one of each layer."""

    points: tuple[str, ...]
    rows: bytes
    """Ascending int64 positions."""
    ops: tuple[Op, ...] = ()
    indexed: bool = False
    """The columns that a top-k picked follow its values, as the bits of int32."""
    targets: bytes | None = None
    """A row stands for its log-probability of one of these int64 tokens."""
    keys: bytes | None = None
    """A row is a query. It stands for each head's weights on these int64 positions, head after head."""
    sums_keys: bool = False


class EditSpec(msgspec.Struct, frozen=True, array_like=True):
    """Turns each of its rows h into `scale * h + vector * (add - ablate * (h @ vector))`."""

    point: str
    rows: int
    """Its ascending int64 positions, as an index into the order's `blobs`."""
    vectors: int
    """Likewise float32 rows: one for all its positions, or one for each."""
    scale: float
    add: float
    ablate: float


class CapturePlan(msgspec.Struct, frozen=True, array_like=True):
    """The rows that the ranks owe one request, and what they change for it."""

    key: int
    specs: list[CaptureSpec]
    first_token: int | None
    """The first decoder position wanted. The prefix cache may cover only what lies before it."""
    skip_prefix_cache: bool = False
    """The prefix cache must not be trusted for this prompt."""
    changes: list[EditSpec] = []
    blobs: list[bytes] = []
    two_way: list[Span] = []
    """Tokens that attend to each other both ways, and so must be computed in one step."""


class RowRange(msgspec.Struct, frozen=True, array_like=True):
    """Stands for `count` consecutive rows of a want, from row `first` on."""

    key: int
    spec: int
    first: int
    count: int


class TensorInfo(msgspec.Struct, frozen=True, array_like=True):
    """Describes `[members, rows, width]` values: the rows of its pieces, end to end, for each member."""

    row_ranges: list[RowRange]
    pooled: bool
    """Each piece has one row."""
    members: list[int]
    """Places among the points of the pieces' wants."""
    shard: int
    """The place of these columns among a point's shards, in checkpoint order."""
    width: int
    dtype: str
    frame: int
    start: int
    stop: int


class CaptureFailure(msgspec.Struct, frozen=True, array_like=True):
    key: int
    cause: str


_HEADER = msgspec.msgpack.Decoder(tuple[list[TensorInfo], list[CaptureFailure]])


@dataclass
class StepOutput:
    """What one rank sends after one step. A fault voids its request's pieces."""

    tensor_infos: list[TensorInfo] = field(default_factory=list)
    data: list[np.ndarray] = field(default_factory=list)
    """Frames of bytes: one, unless the step had more than a device may hold back."""
    failures: list[CaptureFailure] = field(default_factory=list)
    copied: torch.cuda.Event | None = None
    """Fires once the data has left the GPU."""
    conditional_failures: list[tuple[np.ndarray, list[CaptureFailure]]] = field(default_factory=list)
    """Faults that hold if their byte is set."""

    def synchronize(self) -> None:
        """Wait for the device. This must not run on the engine's thread."""
        if self.copied is not None:
            self.copied.synchronize()
        self.failures += [
            failure
            for condition, failures in self.conditional_failures
            if condition.any()
            for failure in failures
        ]

    def row_ranges(self) -> Iterator[tuple[TensorInfo, RowRange, np.ndarray]]:
        """Each piece with its `[members, rows, bytes of a row]`."""
        for tensor_info in self.tensor_infos:
            row_bytes, start = tensor_info.width * getattr(torch, tensor_info.dtype).itemsize, 0
            values = self.data[tensor_info.frame][tensor_info.start : tensor_info.stop].reshape(
                len(tensor_info.members), -1, row_bytes
            )
            for row_range in tensor_info.row_ranges:
                yield (
                    tensor_info,
                    row_range,
                    values[:, start : (start := start + (1 if tensor_info.pooled else row_range.count))],
                )

    def frames(self) -> list[Any]:
        self.synchronize()
        return [msgspec.msgpack.encode((self.tensor_infos, self.failures)), *self.data]

    @classmethod
    def from_frames(cls, header: memoryview, *buffers: memoryview) -> "StepOutput":
        tensor_infos, failures = _HEADER.decode(header)
        return cls(tensor_infos, [np.frombuffer(buffer, np.uint8) for buffer in buffers], failures)


class DeferredOps(msgspec.Struct, frozen=True, array_like=True):
    """Operations that a step could not apply, with their float32 `[members, rows, width]`."""

    ops: tuple[Op, ...]
    indexed: bool
    shape: tuple[int, ...]
    values: bytes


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
