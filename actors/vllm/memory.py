"""Limits an engine's memory where it shares its device: on a CPU, and on the GPU of `vlmtap.load`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from vlmtap.actors.families import Family
from vlmtap.actors.planning.plan import EnginePlan
from vlmtap.patching import replaced

_LEAST_KV_BYTES = 1 << 29
_TOKENS_PER_GPU_REQUEST = 256
"""Each request of a full batch needs some cache, and under linear attention a whole state."""


def needed_kv_bytes(plan: EnginePlan, family: Family) -> int:
    """Return the size of a KV cache for two full contexts. vLLM would otherwise take all that it may."""
    itemsize = getattr(torch, plan.info.catalog.dtype).itemsize
    keys = [math.prod(family.table.key_shape(index)) for index in range(plan.load_scope.decoder_blocks)]
    tokens = max(2 * plan.info.max_tokens, _TOKENS_PER_GPU_REQUEST * plan.info.batch_size if plan.gpu else 0)
    return max(tokens * 2 * sum(keys) * itemsize, _LEAST_KV_BYTES)


@contextmanager
def budgeting_free_memory() -> Iterator[None]:
    """Make vLLM apply `gpu_memory_utilization` to the free memory.

    By default it applies to the whole GPU, and vLLM refuses to start if that much is not free.
    """
    from vllm.v1.worker import gpu_worker

    def share_of_free(snapshot: Any, cache_config: Any, *_: object, **__: object) -> int:
        return int(snapshot.free_memory * cache_config.resolved_gpu_memory_utilization)

    with replaced(gpu_worker, "request_memory", share_of_free):
        yield
