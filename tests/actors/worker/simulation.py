"""Stand-ins for vLLM in tests of the ranks' code: several ranks, and attention over a paged KV cache."""

import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import torch
from torch import nn

from vlmtap.actors.protocol import CapturePlan
from vlmtap.actors.worker import attention

BLOCK_SIZE = 4


def as_received(capture_plan):
    """The plan after its way to a rank."""
    return msgspec.msgpack.decode(msgspec.msgpack.encode(capture_plan), type=CapturePlan)


def on_ranks(ranks, work):
    """Call `work(rank, join)` in one thread for each rank, where `join` is an all-gather of columns."""
    barrier, parts = threading.Barrier(ranks, timeout=20), [None] * ranks

    def run(rank):
        def join(rows):
            parts[rank] = rows
            barrier.wait()
            whole = torch.cat(parts, dim=1)
            barrier.wait()
            return whole

        with torch.inference_mode():
            return work(rank, join)

    with ThreadPoolExecutor(ranks) as threads:
        return list(threads.map(run, range(ranks)))


class PagedAttention(nn.Module):
    """Returns the outputs that it is handed, as a fused kernel's, and holds a cache in shuffled blocks."""

    def __init__(self, keys, values, heads, scale, soft_cap=None, window=None, two_way=False):
        """`keys` and `values` have `[tokens, KV heads, head size]` for each request."""
        super().__init__()
        counts = [len(own) // BLOCK_SIZE + 1 for own in keys]
        ids = np.split(np.random.default_rng(0).permutation(sum(counts)) + 1, np.cumsum(counts)[:-1])
        # The padding block and the unused end of a block hold NaN, which must never reach a result.
        shape = (2, sum(counts) + 1, BLOCK_SIZE, *keys[0].shape[1:])
        cache = torch.full(shape, torch.nan, dtype=keys[0].dtype)
        for blocks, *own in zip(ids, keys, values, strict=True):
            slots = (blocks[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).ravel()[: len(own[0])]
            cache.flatten(1, 2)[:, slots] = torch.stack(own)

        def reader(part):
            return lambda blocks: cache[part][blocks].flatten(1, 2).transpose(1, 2)

        tables = attention.BlockTables(BLOCK_SIZE, ids.__getitem__)
        self.layer = attention.AttentionLayer(
            heads, keys[0][0].numel(), reader(0), tables, scale, soft_cap, window, two_way, reader(1)
        )

    def forward(self, queries, outputs):
        return outputs.clone()
