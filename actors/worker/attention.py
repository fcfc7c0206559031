"""Recomputes attention weights from a step's queries and the keys in the KV cache.

The model keeps its fused attention kernel, which never materialises the weights.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch

from vlmtap.actors.worker.device import UploadCache, rows_at_once
from vlmtap.actors.worker.slice_batch import SliceChunk


@dataclass(frozen=True)
class BlockTables:
    """Maps each request to its blocks in the KV cache. Several layers may share one instance."""

    size: int
    """Tokens per block."""
    of: Callable[[int], np.ndarray]
    """Returns a request's block ids, given its key."""


@dataclass(frozen=True)
class AttentionLayer:
    """What is needed to recompute the weights of one attention layer on this rank."""

    heads: int
    key_width: int
    keys: Callable[[torch.Tensor], torch.Tensor]
    """Maps block ids `[requests, blocks]` to keys `[requests, KV heads, blocks * block size, head size]`."""
    tables: BlockTables
    scale: float
    soft_cap: float | None
    window: int | None
    two_way: bool = False


@dataclass(frozen=True)
class _Batch:
    """The index tensors for requests that have the same number of queries."""

    queries: torch.Tensor
    """`[requests, queries]` positions."""
    reach: torch.Tensor
    """`[requests, queries]`: the last key that each query sees in a bidirectional layer."""
    blocks: torch.Tensor
    """`[requests, blocks]` block ids, padded with 0."""
    wanted: torch.Tensor
    """`[requests, keys]` key positions to return, or a boolean mask over all positions if they are summed."""


def weights(
    layer: AttentionLayer, queries: torch.Tensor, chunk: SliceChunk, uploads: UploadCache
) -> torch.Tensor:
    """Map queries `[rows, heads * head size]` to float32 weights `[rows, heads * wanted keys]`."""
    if layer.tables not in chunk.plans:
        chunk.plans[layer.tables] = list(_batches(chunk, layer.tables, uploads, queries.device))
    batches: Sequence[_Batch] = chunk.plans[layer.tables]
    rows = queries.split([batch.queries.numel() for batch in batches])
    return torch.cat([_weights(layer, some, batch) for some, batch in zip(rows, batches, strict=True)])


def _batches(
    chunk: SliceChunk, tables: BlockTables, uploads: UploadCache, device: torch.device
) -> Iterator[_Batch]:
    for _, group in groupby(zip(chunk.captures, chunk.row_ranges, strict=True), lambda pair: pair[1].count):
        pairs = list(group)
        queries = np.stack(
            [capture.positions[row_range.first :][: row_range.count] for capture, row_range in pairs]
        )
        reach = queries.copy()
        for row, (capture, _) in zip(reach, pairs, strict=True):
            for start, stop in capture.two_way:
                row[(start <= row) & (row < stop)] = stop - 1
        # Include one position that no query sees. Keys that do not exist yet read its weight of zero.
        count = int(reach.max() + 1) // tables.size + 1
        blocks = np.zeros((len(pairs), count), np.int64)
        keys = []
        for row, (capture, _) in zip(blocks, pairs, strict=True):
            own = tables.of(capture.key)[:count]
            row[: len(own)] = own
            keys.append(np.frombuffer(capture.spec.keys or b"", np.int64))
        if any(capture.spec.sums_keys for capture, _ in pairs):  # Any others have one key each.
            wanted = np.stack([np.isin(np.arange(count * tables.size), own) for own in keys])
        else:
            wanted = np.stack(keys)
        yield _Batch(*(uploads.of(array, device) for array in (queries, reach, blocks, wanted)))


def _weights(layer: AttentionLayer, queries: torch.Tensor, batch: _Batch) -> torch.Tensor:
    requests, count = batch.queries.shape
    queries = (queries.float() * layer.scale).view(requests, count, layer.heads, -1).transpose(1, 2)
    kv_heads, size = layer.key_width // queries.shape[-1], layer.tables.size
    grouped = queries.reshape(requests, kv_heads, -1, queries.shape[-1])
    at_once = rows_at_once(2 * requests * size * layer.key_width)
    scores = torch.cat([grouped @ layer.keys(some).float().mT for some in batch.blocks.split(at_once, 1)], -1)
    scores = scores.view(requests, layer.heads, count, -1)
    if layer.soft_cap:
        scores.div_(layer.soft_cap).tanh_().mul_(layer.soft_cap)
    query_positions = batch.queries[:, None, :, None]
    keys = torch.arange(scores.shape[-1], device=scores.device)
    if layer.window:
        scores.masked_fill_(keys <= query_positions - layer.window, -torch.inf)
    last = batch.reach[:, None, :, None] if layer.two_way else query_positions
    probabilities = scores.masked_fill_(keys > last, -torch.inf).softmax(-1)
    wanted = batch.wanted[:, None, None]
    if wanted.dtype == torch.bool:
        probabilities = probabilities.mul_(wanted).sum(-1, keepdim=True)
    else:
        probabilities = probabilities.gather(
            -1, wanted.clamp(max=len(keys) - 1).expand(-1, layer.heads, count, -1)
        )
    return probabilities.transpose(1, 2).reshape(requests * count, -1)
