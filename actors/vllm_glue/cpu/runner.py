"""Mends what vLLM's V1 runner takes for granted on a GPU and lacks on a CPU."""

from functools import partial
from typing import Any

import numpy as np
import torch
from vllm.v1.kv_cache_interface import AttentionSpec


def install(runner: Any) -> None:
    runner.sample_tokens = partial(_sample_tokens, runner, runner.sample_tokens)
    runner._zero_block_ids = partial(_zero_blocks, runner)


class _SpareGenerator(torch.Generator):
    def get_offset(self) -> int:
        return 0

    def set_offset(self, offset: int) -> torch.Generator:
        return self


def _sample_tokens(runner: Any, sample: Any, grammar: Any) -> Any:
    """vLLM samples after every chunk of a prompt and then rewinds, which a CPU's generator cannot do."""
    batch = runner.input_batch
    unfinished = np.flatnonzero(runner.discard_request_mask.np[: batch.num_reqs]).tolist()
    own = {row: batch.generators[row] for row in unfinished if row in batch.generators}
    batch.generators.update(dict.fromkeys(own, _SpareGenerator()))
    try:
        return sample(grammar)
    finally:
        batch.generators.update(own)


def _zero_blocks(runner: Any, block_ids: list[int]) -> None:
    """vLLM's own leaves out layers with a sliding window."""
    config, layers = runner.kv_cache_config, runner.compilation_config.static_forward_context
    index = torch.tensor(block_ids)
    for group in config.kv_cache_groups:
        if isinstance(group.kv_cache_spec, AttentionSpec):
            for name in group.layer_names:
                layers[name].kv_cache.unflatten(0, (config.num_blocks, -1))[index] = 0
