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
    """The later decoder blocks seem to belong to another pipeline stage, so get no weights and no cache."""
    share_out = utils.get_pp_indices

    def share_out_first(blocks: int, stage: int, stages: int) -> tuple[int, int]:
        # vLLM plans its batches around a KV cache, so one block is built even if none runs.
        return share_out(min(blocks, max(count, 1)), stage, stages)

    with replaced(utils, "get_pp_indices", share_out_first):
        yield


def bypass_decoder(decoder: Any) -> None:
    def forward(
        input_ids: Any, positions: Any, intermediate_tensors: Any = None, inputs_embeds: Any = None, **_: Any
    ) -> Any:
        return inputs_embeds

    decoder.forward = forward


def stop_tower(blocks: nn.Module, count: int) -> None:
    for name, _ in list(blocks.named_children())[count:]:
        blocks.add_module(name, PPMissingLayer())
