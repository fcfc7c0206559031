"""vLLM's CPU attention is always causal. This has an image's rows attend again, to all of that image."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from vllm import _custom_ops as ops

from vlmtap.actors.protocol import Order, Span
from vlmtap.actors.rank.ledger import Segment


class TwoWayAttention:
    def __init__(self, layers: Iterable[Any]) -> None:
        self._spans: dict[int, list[Span]] = {}
        self._images: list[tuple[int, int, Span]] = []
        """Of this step: each one's request, its first row in the batch and its positions."""
        for layer in layers:
            layer.impl.forward = partial(self._attend, layer.impl.forward)

    def open(self, order: Order) -> None:
        self._spans[order.key] = order.two_way

    def close(self, key: int) -> None:
        self._spans.pop(key, None)

    def expect(self, segments: Sequence[Segment]) -> None:
        self._images = [
            (request, one.offset + start - one.position, (start, stop))
            for request, one in enumerate(segments)
            for start, stop in self._spans.get(one.key, ())
            if one.position <= start < one.position + one.count
        ]

    def _attend(
        self,
        causal: Any,
        layer: Any,
        query: Any,
        key: Any,
        value: Any,
        cache: Any,
        step: Any,
        output: Any,
        **more: Any,
    ) -> torch.Tensor:
        causal(layer, query, key, value, cache, step, output, **more)
        for request, first, (start, stop) in self._images if step is not None else ():
            rows = slice(first, first + stop - start)
            alone = _ending_with(layer, step, request, start, stop, query.dtype)
            causal(layer, query[rows], key, value, cache, alone, output[rows], **more)
        return output


def _ending_with(layer: Any, step: Any, request: int, start: int, stop: int, dtype: torch.dtype) -> Any:
    """A step of one request whose last rows are the image's, and may see all that there is."""
    batch = {
        "query_start_loc": torch.tensor([0, stop - start], dtype=torch.int32),
        "seq_lens": torch.tensor([stop], dtype=torch.int32),
        "causal": False,
    }
    schedule = ops.cpu_attn_get_scheduler_metadata(
        *(1, layer.num_heads, layer.num_kv_heads, layer.head_size),
        dtype=dtype,
        sliding_window_size=layer.impl.sliding_window,
        isa=layer.isa,
        enable_kv_split=False,
        kv_cache_dtype=layer.kv_cache_dtype,
        **batch,
    )
    blocks = step.block_table[request : request + 1]
    return replace(
        step, num_actual_tokens=stop - start, block_table=blocks, scheduler_metadata=schedule, **batch
    )
