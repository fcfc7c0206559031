"""Adds and corrects models in vLLM. As a vLLM plugin, `register` is called in each of its processes."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vlmtap.actors.families import Family

ENGINE_VARIABLE = "VLMTAP_ENGINE"
"""Set in the processes of an engine that vlmtap has started."""

_MODELS = {
    "TarsierForConditionalGeneration": f"{__name__}.tarsier",
    # vLLM would run these two through transformers' modules, which the tables do not describe.
    "LlamaForCausalLM": "vllm.model_executor.models.llama",
    "Qwen2ForCausalLM": f"{__name__}.qwen2",
    # On a GPU it would take a variant with fused kernels, between which no hook can go.
    **{
        f"Qwen3_5{mixture}For{task}": "vllm.model_executor.models.qwen3_5"
        for mixture in ("", "Moe")
        for task in ("CausalLM", "ConditionalGeneration")
    },
}


@contextmanager
def patched_model_loading(family: "Family", vision_blocks: int) -> Iterator[None]:
    """A context in which vLLM builds and loads the model that transformers does."""
    from vlmtap.actors.families import Llava
    from vlmtap.actors.vllm.models.weights import translating_weight_names

    with ExitStack() as patches:
        patches.enter_context(translating_weight_names(family))
        if isinstance(family, Llava):
            from vlmtap.actors.vllm.models.llava import loading_llava

            patches.enter_context(loading_llava(vision_blocks, family.feature_depths, family.dropped_rows))
        yield


def register() -> None:
    """Does nothing in a vLLM that vlmtap did not start."""
    if not os.environ.get(ENGINE_VARIABLE):
        return
    from torch import nn
    from vllm import ModelRegistry
    from vllm.model_executor.layers.activation import _ACTIVATION_REGISTRY

    from vlmtap.actors.vllm.error_relay import relay_fatal_errors
    from vlmtap.actors.vllm.message_queues import unlink_queues_when_ready

    relay_fatal_errors()
    unlink_queues_when_ready()
    # By name, so that a process which never loads a model does not import it.
    for architecture, module in _MODELS.items():
        ModelRegistry.register_model(architecture, f"{module}:{architecture}")
    # transformers' name for no activation, which a LLaVA with a linear projector has.
    _ACTIVATION_REGISTRY["linear"] = nn.Identity
