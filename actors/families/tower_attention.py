"""Reads the queries and keys of a tower's attention, from which the ranks compute its weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from vlmtap.errors import CaptureError


@dataclass(frozen=True)
class TowerAttention:
    """The inputs of one call of a tower block's attention, on this rank."""

    queries: torch.Tensor
    """`[rows, heads, head size]`, after any norm and rotary embedding."""
    keys: torch.Tensor
    """`[rows, KV heads, head size]`."""
    bounds: np.ndarray
    """The first row of each tile or window, then the number of rows. A row attends only within its own."""
    scale: float
    key_bias: torch.Tensor | None = None
    """`[rows]`, added to each key's score. It masks padding."""

    @classmethod
    def of_tiles(
        cls, queries: torch.Tensor, keys: torch.Tensor, scale: float, key_bias: torch.Tensor | None = None
    ) -> "TowerAttention":
        """Take `[tiles, rows, heads, head size]`, where each row attends to its whole tile."""
        tiles, rows = queries.shape[:2]
        return cls(queries.flatten(0, 1), keys.flatten(0, 1), np.arange(tiles + 1) * rows, scale, key_bias)


ReadTowerAttention = Callable[..., TowerAttention]
"""Takes a module, followed by the arguments with which the model has called it."""


def from_encoder_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cu_seqlens: torch.Tensor | None = None,
    **_: object,
) -> TowerAttention:
    """Read a call of vLLM's `MMEncoderAttention`, which most of its towers use."""
    queries = query.reshape(*query.shape[:2], module.num_heads, module.head_size)
    keys = key.reshape(*key.shape[:2], module.num_kv_heads, module.head_size)
    if cu_seqlens is None:
        return TowerAttention.of_tiles(queries, keys, module.scale)
    queries, keys, bounds = queries.flatten(0, 1), keys.flatten(0, 1), np.array(cu_seqlens.tolist())
    if bounds[-1] != len(queries) or (np.diff(bounds) < 0).any():
        raise CaptureError("this backend does not count the tower's rows; drop mm_encoder_attn_backend")
    return TowerAttention(queries, keys, bounds, module.scale)
