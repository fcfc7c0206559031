"""Leaves out the blocks that lie past the deepest tap."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from vllm.distributed import utils
from vllm.model_executor.models.utils import PPMissingLayer

from vlmtap.patching import replaced


@contextmanager
def loading_first_blocks(count: int) -> Iterator[None]:
    """Make vLLM build only the first `count` decoder blocks.

    It treats the others as belonging to another pipeline stage, so they get no weights and no KV cache.
    """
    share_out = utils.get_pp_indices

    def share_out_first(blocks: int, stage: int, stages: int) -> tuple[int, int]:
        # vLLM plans its batches around a KV cache, so one block is built even if none runs.
        return share_out(min(blocks, max(count, 1)), stage, stages)

    with replaced(utils, "get_pp_indices", share_out_first):
        yield


def bypass_decoder(decoder: Any) -> None:
    """Make the decoder return its input, for an engine that taps only points before it."""

    def forward(
        input_ids: Any, positions: Any, intermediate_tensors: Any = None, inputs_embeds: Any = None, **_: Any
    ) -> Any:
        return inputs_embeds

    decoder.forward = forward


def bypass_output_head(model: Any, vocabulary: int) -> None:
    """Give vLLM's sampler zeros, for an engine that cannot generate and so drops the token that it draws."""
    model.compute_logits = lambda hidden: hidden.new_zeros(len(hidden), vocabulary)


def stop_tower(blocks: nn.Module, count: int) -> None:
    """Replace the tower's blocks after the first `count` with layers that pass their input through."""
    for name, _ in list(blocks.named_children())[count:]:
        blocks.add_module(name, PPMissingLayer())
