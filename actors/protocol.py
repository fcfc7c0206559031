"""The messages between a replica and its ranks.

The replica sends a `CapturePlan` with each request, and the ranks return its rows in `StepOutput`s. A `key`
is the number by which both sides identify a request.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
import numpy as np
import torch

from vlmtap.taps.parser import Op

Space = Literal["tokens", "vision", "projector", "image_embeds"]
"""What a point's positions index: the decoder's tokens, or an image point's rows over all of the images."""

Span = tuple[int, int]
"""A half-open range of positions, `(start, stop)`."""

IMAGE_SPACES: tuple[Space, ...] = ("vision", "projector", "image_embeds")


def space_of(point: str) -> Space:
    stem = point.partition(".")[0]
    return next((space for space in IMAGE_SPACES if space == stem), "tokens")


class CaptureSpec(msgspec.Struct, frozen=True, array_like=True):
    """Tells the ranks which rows to capture, and which operations to apply to them.

    One spec can cover several points of the same width, such as the output of every decoder block.
    """

    points: tuple[str, ...]
    rows: bytes
    """The positions to capture, as ascending int64."""
    ops: tuple[Op, ...] = ()
    indexed: bool = False
    """Append the column indices of a top-k to its values, as int32 reinterpreted as float32."""
    targets: bytes | None = None
    """For `logprob`, one int64 token id for each row. The rank returns that token's log-probability."""
    keys: bytes | None = None
    """For attention, the int64 key positions. Each row is a query, and becomes `[heads * keys]` weights."""
    sums_keys: bool = False
    """For attention, sum the weights over the keys, so that each row becomes `[heads]`."""


class ChangeSpec(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """What all kinds of edit have in common. Their arrays are given as indices into `CapturePlan.blobs`."""

    point: str
    rows: int
    """The positions to edit, as ascending int64."""


class EditSpec(ChangeSpec, frozen=True):
    """Each selected row h becomes `scale * h + vector * (add - ablate * (h @ vector))`."""

    vectors: int
    """The float32 vectors, `[1, columns]` or `[positions, columns]`."""
    scale: float
    add: float
    ablate: float
    columns: int | None = None
    """The int64 columns of the whole point that count as h. None means all of them."""


class SubspaceSpec(ChangeSpec, frozen=True):
    """Each selected row loses its projection on a subspace."""

    basis: int
    """Orthonormal float32 rows, `[directions, width]`."""


class ClampSpec(ChangeSpec, frozen=True):
    """Each selected row moves along one latent's direction in an autoencoder's decoder."""

    head: str
    latent: int
    value: float


class BlockSpec(ChangeSpec, frozen=True):
    """The queries at the selected positions do not attend to some keys."""

    keys: int
    """The keys' positions, as ascending int64."""
    heads: int | None = None
    """The int64 query heads to which this applies, counted over all ranks. None means all of them."""


AnyChange = EditSpec | SubspaceSpec | ClampSpec | BlockSpec


class CapturePlan(msgspec.Struct, frozen=True, array_like=True):
    """What the ranks do for one request: which rows they return, and which edits they apply."""

    key: int
    specs: list[CaptureSpec]
    first_token: int | None
    """The first decoder position that is captured. A prefix-cache hit must end before it."""
    skip_prefix_cache: bool = False
    """Evict this prompt's blocks from the prefix cache, and compute them again."""
    changes: list[AnyChange] = []
    """The request's edits, in the order in which they apply."""
    blobs: list[bytes] = []
    """The arrays that the edits refer to. An array that several edits share is sent once."""
    two_way: list[Span] = []
    """Spans of tokens with bidirectional attention. Each must be computed within one step."""


class RowRange(msgspec.Struct, frozen=True, array_like=True):
    """Identifies `count` consecutive rows of one `CaptureSpec`."""

    key: int
    spec: int
    """An index into `CapturePlan.specs`."""
    first: int
    """An index into that spec's `rows`, not a position."""
    count: int


class TensorInfo(msgspec.Struct, frozen=True, array_like=True):
    """Describes one `[members, rows, width]` tensor, which is stored in `StepOutput.data[frame][start:stop]`.

    Its rows are those of `row_ranges`, concatenated.
    """

    row_ranges: list[RowRange]
    pooled: bool
    """Each row range has been pooled into a single row."""
    members: list[int]
    """The points that the tensor holds, as indices into `CaptureSpec.points`."""
    shard: int
    """Which tensor-parallel shard of the point's columns this is, counted in checkpoint order."""
    width: int
    dtype: str
    frame: int
    start: int
    stop: int


class CaptureFailure(msgspec.Struct, frozen=True, array_like=True):
    """Tells the replica that a request's capture has failed, and why."""

    key: int
    cause: str


_HEADER = msgspec.msgpack.Decoder(tuple[list[TensorInfo], list[CaptureFailure]])


@dataclass
class StepOutput:
    """What one rank sends after one step. A failure makes all rows of its request invalid."""

    tensor_infos: list[TensorInfo] = field(default_factory=list)
    data: list[np.ndarray] = field(default_factory=list)
    """uint8 frames. There is only one, unless the step captured more than `SLICE_BYTES`."""
    failures: list[CaptureFailure] = field(default_factory=list)
    copied: torch.cuda.Event | None = None
    """Completes when `data` has been copied from the GPU."""
    conditional_failures: list[tuple[np.ndarray, list[CaptureFailure]]] = field(default_factory=list)
    """Pairs of a flag that was computed on the device, and the failures that apply if it is set."""

    def synchronize(self) -> None:
        """Wait for the copy from the device, and resolve the conditional failures.

        This blocks, so it must not be called on the thread that runs the model.
        """
        if self.copied is not None:
            self.copied.synchronize()
        self.failures += [
            failure
            for condition, failures in self.conditional_failures
            if condition.any()
            for failure in failures
        ]

    def row_ranges(self) -> Iterator[tuple[TensorInfo, RowRange, np.ndarray]]:
        """Yield each row range with its values, as uint8 `[members, rows, bytes per row]`."""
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
        """Serialise this output as the frames of a ZeroMQ message: a header, then the data."""
        self.synchronize()
        return [msgspec.msgpack.encode((self.tensor_infos, self.failures)), *self.data]

    @classmethod
    def from_frames(cls, header: memoryview, *buffers: memoryview) -> "StepOutput":
        tensor_infos, failures = _HEADER.decode(header)
        return cls(tensor_infos, [np.frombuffer(buffer, np.uint8) for buffer in buffers], failures)


class DeferredOps(msgspec.Struct, frozen=True, array_like=True):
    """Operations that the replica asks the ranks to apply once a request has finished.

    `values` holds their float32 input, whose `shape` is `[members, rows, width]`.
    """

    ops: tuple[Op, ...]
    indexed: bool
    shape: tuple[int, ...]
    values: bytes


class RankReport(msgspec.Struct, frozen=True):
    """One rank's device, memory use and CUDA graphs, as `vlmtap doctor` reports them."""

    device: str
    peak_bytes: int
    budget_bytes: int
    step_tokens: int
    """The most tokens in one step."""
    graph_sizes: list[int]
    """The token counts that have a CUDA graph. A shorter step is padded to the next one."""
    syncs: dict[str, int]
    """How often a step waited for the GPU, by line of code."""
