"""Attends over prompts with PyTorch's kernel, which in float32 on AVX2 is much faster than vLLM's."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

_FEWEST_ROWS = 128  # Below this, gathering the keys from their blocks costs more than it saves.

_vllm_attention = CPUAttentionBackendImpl.forward


def install() -> None:
    CPUAttentionBackendImpl.forward = _forward


def _forward(
    self: Any,
    layer: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    kv_cache: torch.Tensor,
    attn_metadata: Any,
    output: torch.Tensor,
    **scales: Any,
) -> torch.Tensor:
    step = attn_metadata
    long = step is not None and step.max_query_len >= _FEWEST_ROWS and step.causal
    if not (long and _is_plain(self) and layer.isa == "vec" and kv_cache.dtype == torch.float32):
        return _vllm_attention(self, layer, query, key, value, kv_cache, step, output, **scales)
    starts = step.query_start_loc.tolist()
    for n, length in enumerate(step.seq_lens.tolist()):
        rows = slice(starts[n], starts[n + 1])
        output[rows] = attend(query[rows], kv_cache, step.block_table[n], length, self.scale)
    return output


def _is_plain(attention: Any) -> bool:
    return (
        attention.attn_type == AttentionType.DECODER
        and attention.sliding_window == -1
        and attention.alibi_slopes is None
        and attention.sinks is None
        and not attention.logits_soft_cap
    )


def attend(
    query: torch.Tensor, kv_cache: torch.Tensor, block_table: torch.Tensor, length: int, scale: float
) -> torch.Tensor:
    """Causal attention of a sequence's last `[rows, heads, head size]` over its `length` cached positions."""
    rows, _, size = query.shape
    _, heads, block, _ = kv_cache.shape
    # For each head, a block holds its keys as [head size, block] and then its values as [block, head size].
    keys, values = kv_cache[block_table[: -(-length // block)]].view(-1, heads, 2, block * size).unbind(2)
    keys = keys.unflatten(2, (size, block)).permute(1, 0, 3, 2).flatten(1, 2)
    values = values.unflatten(2, (block, size)).transpose(0, 1).flatten(1, 2)
    mask = None if rows == length else torch.ones(rows, length, dtype=torch.bool).tril(length - rows)
    return scaled_dot_product_attention(
        query.transpose(0, 1)[None],
        keys[None, :, :length],
        values[None, :, :length],
        attn_mask=mask,
        is_causal=mask is None,
        scale=scale,
        enable_gqa=True,
    )[0].transpose(0, 1)
