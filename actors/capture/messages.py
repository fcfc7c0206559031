"""What travels between a replica and its ranks."""

from typing import Literal

import msgspec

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
