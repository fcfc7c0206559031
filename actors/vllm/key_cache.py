"""Reads keys and values back from vLLM's KV cache, so that attention can be recomputed."""

from collections.abc import Callable, Container
from functools import cache, partial
from typing import Any, Literal

import numpy as np
import torch

from vlmtap.actors.worker.attention import AttentionLayer, BlockTables
from vlmtap.errors import CaptureError

_Layout = Callable[[torch.Tensor], torch.Tensor]
"""From cache blocks `[..., block size, 2 * head size]` to keys or values, `[..., block size, head size]`."""


class KeyCache:
    """Tracks the KV-cache blocks of the requests that tap or block attention."""

    def __init__(self, runner: Any, modules: dict[str, Any], two_way: Container[str] = ()) -> None:
        """`modules` has vLLM's attention layer for each point."""
        self._runner, self._modules, self._two_way = runner, modules, two_way
        self._blocks: dict[int, list[list[int]]] = {}
        self.layer, self._tables = cache(self._layer), cache(self._make_tables)

    def __len__(self) -> int:
        return len(self._blocks)

    def open(self, key: int, blocks: Any) -> None:
        self._blocks[key] = [list(group) for group in blocks]

    def close(self, key: int) -> None:
        self._blocks.pop(key, None)

    def follow(self, running: Any, keys: dict[str, int]) -> None:
        """Record the blocks that the scheduler has added to running requests."""
        for request, new in zip(running.req_ids, running.new_block_ids, strict=True) if self._blocks else ():
            if new is not None and (key := keys.get(request)) in self._blocks:
                for group, more in zip(self._blocks[key], new, strict=True):
                    group += more

    def _layer(self, point: str) -> AttentionLayer:
        module = self._modules[point]
        # On an H100, a model whose images attend both ways has two kernels, which share their settings.
        kernel, blocks = module.impl.get_impl_variants()[0], module.kv_cache
        if any(getattr(kernel, name, None) is not None for name in ("alibi_slopes", "sinks")):
            raise CaptureError("attention weights with ALiBi or sinks cannot be worked out")
        if blocks.dtype != self._runner.dtype or blocks.shape[1::2] != (
            module.num_kv_heads,
            2 * module.head_size,
        ):
            raise CaptureError("attention weights need a cache that is not quantised; set kv_cache_dtype")
        groups = self._runner.kv_cache_config.kv_cache_groups
        number = next(n for n, group in enumerate(groups) if module.layer_name in group.layer_names)
        tables = self._tables(number, groups[number].block_size, blocks.shape[2])
        keys = partial(_read, _find_layout(module, "keys"), module)
        value_layout = cache(partial(_find_layout, module, "values"))  # Only `+block` needs it.

        def values(blocks: torch.Tensor) -> torch.Tensor:
            return _read(value_layout(), module, blocks)

        scoring = kernel.scale, kernel.logits_soft_cap, module.sliding_window, point in self._two_way
        return AttentionLayer(
            module.num_heads, module.num_kv_heads * module.head_size, keys, tables, *scoring, values
        )

    def _make_tables(self, group: int, scheduled_size: int, size: int) -> BlockTables:
        parts = np.arange(scheduled_size // size)  # A kernel may split the scheduler's blocks.
        return BlockTables(
            size, lambda key: np.add.outer(np.array(self._blocks[key][group]) * len(parts), parts).ravel()
        )


def _read(layout: _Layout, module: Any, blocks: torch.Tensor) -> torch.Tensor:
    return layout(module.kv_cache[blocks]).transpose(1, 2).flatten(2, 3)


def _find_layout(module: Any, part: Literal["keys", "values"]) -> _Layout:
    """Find out how the attention backend arranges keys or values within a cache block.

    Each backend has its own layout, so this has it write numbered ones and looks where they end up.
    """
    real = module.kv_cache
    heads, rows, size = real.shape[1], real.shape[2], module.head_size
    slots = torch.arange(rows, device=real.device)

    def written(digits: torch.Tensor) -> torch.Tensor:
        block = torch.zeros_like(real[:1])
        digits = digits.to(real)[:, None].repeat(1, heads, 1)
        zeros = torch.zeros_like(digits)
        keys, values = (digits, zeros) if part == "keys" else (zeros, digits)
        module.impl.do_kv_cache_update(module, keys, values, block, slots)
        return block[0, -1].long()

    numbers = torch.arange(1, rows * size + 1, device=real.device).view(rows, size)
    # A digit at a time, since bfloat16 holds whole numbers only up to 256.
    found = sum(written(numbers // 256**digit % 256) * 256**digit for digit in range(3))
    assert isinstance(found, torch.Tensor)
    order = found.flatten().argsort()[-rows * size :].view(rows, size)
    layouts: list[_Layout] = [
        lambda blocks: blocks[..., :size],
        lambda blocks: blocks[..., size:],
        lambda blocks: blocks.flatten(-2)[..., : rows * size].unflatten(-1, (size, rows)).mT,
        lambda blocks: blocks.flatten(-2)[..., order],
    ]
    for layout in layouts:  # All but the last are views, and so faster.
        if torch.equal(layout(found), numbers):
            return layout
    raise CaptureError(
        f"the {part} of {type(module.impl).__name__} cannot be read back; choose another backend"
    )
