"""Applies `+block`, which hides some keys from some queries.

The model's fused kernel attends for the whole batch as usual. The outputs of the chosen queries are then
computed again from the KV cache, with the keys masked, and overwritten.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
import torch

from vlmtap.actors.protocol import BlockSpec, CapturePlan, Span
from vlmtap.actors.worker import attention
from vlmtap.actors.worker.attention import AttentionLayer, Queries, QueryBatch
from vlmtap.actors.worker.device import UploadCache, rows_at_once
from vlmtap.actors.worker.editor import ActiveEdits, PendingEdits
from vlmtap.actors.worker.tracker import BatchSegment, ColumnShard


@dataclass(frozen=True)
class _Block:
    """One decoded `BlockSpec`."""

    queries: np.ndarray
    keys: np.ndarray
    heads: np.ndarray | None


@dataclass
class _BlockedQueries(PendingEdits):
    """The queries of one layer that are blocked in the current batch, with their rows in that batch."""

    runs: list[tuple[Queries, np.ndarray]] = field(default_factory=list)


class Knockout(ActiveEdits[_BlockedQueries]):
    """Holds the `+block` edits of the running requests, and applies them when a hook calls `apply`."""

    def __init__(
        self, column_shards: Mapping[str, ColumnShard], attention_at: Callable[[str], AttentionLayer] | None
    ) -> None:
        """`column_shards` has the points of this rank, and says which of a layer's heads it holds."""
        super().__init__()
        self._column_shards, self._attention_at = column_shards, attention_at
        self._blocks: dict[int, dict[str, list[_Block]]] = {}
        self._two_way: dict[int, Sequence[Span]] = {}
        self._uploads = UploadCache()

    def __len__(self) -> int:
        return len(self._blocks)

    def open(self, capture_plan: CapturePlan) -> None:
        def array(blob: int) -> np.ndarray:
            return np.frombuffer(capture_plan.blobs[blob], np.int64)

        blocks: dict[str, list[_Block]] = defaultdict(list)
        for spec in capture_plan.changes:
            if isinstance(spec, BlockSpec) and spec.point in self._column_shards:
                heads = None if spec.heads is None else array(spec.heads)
                blocks[spec.point].append(_Block(array(spec.rows), array(spec.keys), heads))
        if blocks:
            self._blocks[capture_plan.key], self._two_way[capture_plan.key] = blocks, capture_plan.two_way

    def close(self, key: int) -> None:
        self._blocks.pop(key, None)
        self._two_way.pop(key, None)

    def expect(self, segments: Sequence[BatchSegment]) -> None:
        """Work out which queries of the decoder's next batch are blocked."""
        self._uploads = UploadCache()
        if not self._blocks:
            return
        expected = sum(segment.count for segment in segments)
        for segment in segments:
            bounds = [segment.position, segment.position + segment.count]
            for point, blocks in self._blocks.get(segment.key, {}).items():
                inside = [block.queries[slice(*block.queries.searchsorted(bounds))] for block in blocks]
                if len(positions := reduce(np.union1d, inside)):
                    active = self._active.setdefault(point, _BlockedQueries(expected, per_token=True))
                    queries = Queries(segment.key, positions, self._two_way[segment.key])
                    active.runs.append((queries, positions + (segment.offset - segment.position)))
                    active.keys.add(segment.key)

    def apply(self, point: str, queries: torch.Tensor, output: torch.Tensor) -> None:
        """Overwrite the blocked rows of the layer's `output`. Both are `[batch rows, heads * head size]`."""
        assert self._attention_at is not None, "this rank has no attention layers"
        active, layer, device = self._active[point], self._attention_at(point), output.device
        by_head = output.view(len(output), layer.heads, -1)
        for runs in _chunks(active.runs, layer):
            rows = iter(own for _, own in runs)
            for batch in attention.query_batches(
                (one for one, _ in runs), layer.tables, self._uploads, device
            ):
                index = self._uploads.of(np.concatenate([next(rows) for _ in batch.members]), device)
                chosen, keys = self._masks(point, batch, layer.heads)
                weights = attention.probabilities(layer, queries[index], batch, _hidden(chosen, keys))
                blocked = attention.weighted_values(layer, weights, batch).to(output.dtype)
                changes = chosen.any(-1).transpose(1, 2).flatten(0, 1)[..., None]
                by_head[index] = torch.where(changes, blocked, by_head[index])
        active.saw(len(output))

    def hidden(self, point: str, heads: int, batch: QueryBatch) -> torch.Tensor | None:
        """Return the keys that these queries do not see, so that a tap of the weights shows the edit."""
        if not any(point in self._blocks.get(one.key, ()) for one in batch.members):
            return None
        return _hidden(*self._masks(point, batch, heads))

    def _masks(self, point: str, batch: QueryBatch, heads: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return two masks: `[requests, heads or 1, queries, edits]` and `[requests, edits, keys]`."""
        own = [self._blocks.get(one.key, {}).get(point, []) for one in batch.members]
        by_head = any(block.heads is not None for blocks in own for block in blocks)
        held = self._column_shards[point].shard * heads + np.arange(heads)
        requests, count = batch.positions.shape
        chosen = np.zeros((requests, heads if by_head else 1, count, max(map(len, own))), bool)
        keys = np.zeros((requests, chosen.shape[-1], batch.length), bool)
        for request, (one, blocks) in enumerate(zip(batch.members, own, strict=True)):
            for number, block in enumerate(blocks):
                in_heads = True if block.heads is None else np.isin(held, block.heads)[:, None]
                chosen[request, :, :, number] = np.isin(one.positions, block.queries) & in_heads
                keys[request, number, block.keys[block.keys < batch.length]] = True
        device = batch.positions.device
        return self._uploads.of(chosen, device), self._uploads.of(keys, device)


def _hidden(chosen: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """Return `[requests, heads or 1, queries, keys]`: true where any edit has both the query and the key."""
    return (chosen.float() @ keys.float()[:, None]) > 0


def _chunks(
    runs: Sequence[tuple[Queries, np.ndarray]], layer: AttentionLayer
) -> Iterator[list[tuple[Queries, np.ndarray]]]:
    """Split the queries into lists whose weights fit in the memory that is reserved for capture."""
    longest = max(int(attention.last_visible(one.positions[-1:], one.two_way)[0]) for one, _ in runs)
    at_once = rows_at_once(layer.heads * max(longest + layer.tables.size + 1, layer.key_width))
    chunk: list[tuple[Queries, np.ndarray]] = []
    room = at_once
    for one, rows in runs:
        for start in range(0, len(rows), at_once):
            piece = slice(start, start + at_once)
            if len(rows[piece]) > room:
                yield chunk
                chunk, room = [], at_once
            chunk.append((Queries(one.key, one.positions[piece], one.two_way), rows[piece]))
            room -= len(rows[piece])
    yield chunk
