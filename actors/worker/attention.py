"""Recomputes a decoder's attention from a step's queries and the keys and values in the KV cache.

The model keeps its fused attention kernel, which never materialises the weights.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch

from vlmtap.actors.protocol import Span
from vlmtap.actors.worker.device import UploadCache, rows_at_once
from vlmtap.actors.worker.slice_batch import SliceChunk

ReadCache = Callable[[torch.Tensor], torch.Tensor]
"""Maps block ids `[requests, blocks]` to `[requests, KV heads, blocks * block size, head size]`."""


@dataclass(frozen=True)
class BlockTables:
    """Maps each request to its blocks in the KV cache. Several layers may share one instance."""

    size: int
    """Tokens per block."""
    of: Callable[[int], np.ndarray]
    """Returns a request's block ids, given its key."""


@dataclass(frozen=True)
class AttentionLayer:
    """What is needed to recompute one attention layer on this rank."""

    heads: int
    key_width: int
    keys: ReadCache
    tables: BlockTables
    scale: float
    soft_cap: float | None
    window: int | None
    two_way: bool = False
    values: ReadCache | None = None


@dataclass(frozen=True)
class Queries:
    """Some of one request's queries in the current step."""

    key: int
    positions: np.ndarray
    two_way: Sequence[Span]


@dataclass(frozen=True)
class QueryBatch:
    """The index tensors for requests that have the same number of queries."""

    members: Sequence[Queries]
    positions: torch.Tensor
    """`[requests, queries]`."""
    reach: torch.Tensor
    """`[requests, queries]`: the last key that each query sees in a bidirectional layer."""
    blocks: torch.Tensor
    """`[requests, blocks]` block ids, padded with 0."""
    length: int
    """The number of key positions in those blocks."""


Hidden = Callable[[QueryBatch], torch.Tensor | None]
"""Returns the keys that a batch's edits block, as bool `[requests, heads or 1, queries, keys]`, if any."""


def last_visible(queries: np.ndarray, two_way: Sequence[Span]) -> np.ndarray:
    """Return the position of the last key that each query sees in a bidirectional layer."""
    reach = queries.copy()
    for start, stop in two_way:
        reach[(start <= queries) & (queries < stop)] = stop - 1
    return reach


def query_batches(
    queries: Iterable[Queries], tables: BlockTables, uploads: UploadCache, device: torch.device
) -> Iterator[QueryBatch]:
    """Put adjacent requests that have the same number of queries into one batch."""
    for _, group in groupby(queries, lambda one: len(one.positions)):
        members = list(group)
        positions = np.stack([one.positions for one in members])
        reach = np.stack([last_visible(one.positions, one.two_way) for one in members])
        # Include one position that no query sees. Keys that do not exist yet read its weight of zero.
        count = int(reach.max() + 1) // tables.size + 1
        blocks = np.zeros((len(members), count), np.int64)
        for row, one in zip(blocks, members, strict=True):
            own = tables.of(one.key)[:count]
            row[: len(own)] = own
        on_device = [uploads.of(array, device) for array in (positions, reach, blocks)]
        yield QueryBatch(members, on_device[0], on_device[1], on_device[2], count * tables.size)


def probabilities(
    layer: AttentionLayer, queries: torch.Tensor, batch: QueryBatch, hidden: torch.Tensor | None
) -> torch.Tensor:
    """Map queries `[rows, heads * head size]` to float32 weights `[requests, heads, queries, keys]`.

    A query that `hidden` leaves without any key gets weights of zero.
    """
    requests, count = batch.positions.shape
    queries = (queries.float() * layer.scale).view(requests, count, layer.heads, -1).transpose(1, 2)
    grouped = queries.reshape(requests, layer.key_width // queries.shape[-1], -1, queries.shape[-1])
    pieces = batch.blocks.split(_blocks_at_once(layer, batch), 1)
    scores = torch.cat([grouped @ layer.keys(some).float().mT for some in pieces], -1)
    scores = scores.view(requests, layer.heads, count, -1)
    if layer.soft_cap:
        scores.div_(layer.soft_cap).tanh_().mul_(layer.soft_cap)
    unseen = _unseen(layer, batch)
    if hidden is None:
        return scores.masked_fill_(unseen, -torch.inf).softmax(-1)
    unseen = unseen | hidden
    weights = scores.masked_fill_(unseen, -torch.inf).softmax(-1)
    return weights.masked_fill_(unseen.all(-1, keepdim=True), 0)


def weighted_values(layer: AttentionLayer, weights: torch.Tensor, batch: QueryBatch) -> torch.Tensor:
    """Map the result of `probabilities` to each head's output, as float32 `[rows, heads, head size]`."""
    assert layer.values is not None, "this layer's values cannot be read"
    requests, count = batch.positions.shape
    at_once = _blocks_at_once(layer, batch)
    # A position that no query sees may hold another request's NaN, which a weight of zero would not hide.
    unused = _unseen(layer, batch).all(2)[..., None]
    parts = []
    for blocks, own_weights, own_unused in zip(
        batch.blocks.split(at_once, 1),
        weights.split(at_once * layer.tables.size, -1),
        unused.split(at_once * layer.tables.size, 2),
        strict=True,
    ):
        values = layer.values(blocks).float().masked_fill(own_unused, 0)
        parts.append(own_weights.reshape(requests, values.shape[1], -1, values.shape[2]) @ values)
    outputs = torch.stack(parts).sum(0).view(requests, layer.heads, count, -1)
    return outputs.transpose(1, 2).flatten(0, 1)


def weights(
    layer: AttentionLayer, queries: torch.Tensor, chunk: SliceChunk, uploads: UploadCache, hidden: Hidden
) -> torch.Tensor:
    """For a tap, map queries `[rows, heads * head size]` to float32 weights `[rows, heads * wanted keys]`."""
    if layer.tables not in chunk.plans:
        chunk.plans[layer.tables] = list(_tap_batches(chunk, layer.tables, uploads, queries.device))
    batches: Sequence[tuple[QueryBatch, torch.Tensor]] = chunk.plans[layer.tables]
    rows = queries.split([batch.positions.numel() for batch, _ in batches])
    return torch.cat(
        [
            _of_wanted_keys(probabilities(layer, some, batch, hidden(batch)), wanted)
            for some, (batch, wanted) in zip(rows, batches, strict=True)
        ]
    )


def _tap_batches(
    chunk: SliceChunk, tables: BlockTables, uploads: UploadCache, device: torch.device
) -> Iterator[tuple[QueryBatch, torch.Tensor]]:
    """Yield each batch with its `[requests, keys]` positions to return, or a mask of those to sum."""
    queries = [
        Queries(capture.key, capture.positions[row_range.first :][: row_range.count], capture.two_way)
        for capture, row_range in zip(chunk.captures, chunk.row_ranges, strict=True)
    ]
    remaining = iter(chunk.captures)
    for batch in query_batches(queries, tables, uploads, device):
        specs = [next(remaining).spec for _ in batch.members]
        keys: list[np.ndarray] = [np.frombuffer(spec.keys or b"", np.int64) for spec in specs]
        if any(spec.sums_keys for spec in specs):  # Any others have one key each.
            keys = [np.isin(np.arange(batch.length), own) for own in keys]
        yield batch, uploads.of(np.stack(keys), device)


def _of_wanted_keys(weights: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    requests, heads, count, length = weights.shape
    wanted = wanted[:, None, None]
    if wanted.dtype == torch.bool:
        weights = weights.mul_(wanted).sum(-1, keepdim=True)
    else:
        weights = weights.gather(-1, wanted.clamp(max=length - 1).expand(-1, heads, count, -1))
    return weights.transpose(1, 2).reshape(requests * count, -1)


def _unseen(layer: AttentionLayer, batch: QueryBatch) -> torch.Tensor:
    """Return `[requests, 1, queries, keys]`: the keys that the model's own mask hides."""
    queries = batch.positions[:, None, :, None]
    keys = torch.arange(batch.length, device=queries.device)
    unseen = keys > (batch.reach[:, None, :, None] if layer.two_way else queries)
    return unseen | (keys <= queries - layer.window) if layer.window else unseen


def _blocks_at_once(layer: AttentionLayer, batch: QueryBatch) -> int:
    return rows_at_once(2 * len(batch.members) * layer.tables.size * layer.key_width)
