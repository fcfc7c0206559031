"""What vLLM lacks. It calls `register` in each of its processes, as a general plugin."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vlmtap.actors.families import Family


def mending(family: "Family", vision_blocks: int) -> AbstractContextManager[None]:
    """A context in which vLLM builds the model that transformers builds."""
    from vlmtap.actors.families import Llava

    if not isinstance(family, Llava):
        return nullcontext()
    from vlmtap.actors.vllm_glue.models.llava import loading_llava

    return loading_llava(vision_blocks, family.feature_depths, family.dropped_rows)


def register() -> None:
    from torch import nn
    from vllm import ModelRegistry
    from vllm.model_executor.layers.activation import _ACTIVATION_REGISTRY

    from vlmtap.actors.vllm_glue.last_words import report_last_words

    report_last_words()
    # By name, so that a process which never loads the model does not import it.
    ModelRegistry.register_model(
        "TarsierForConditionalGeneration", f"{__name__}.tarsier:TarsierForConditionalGeneration"
    )
    # transformers' name for no activation, which a LLaVA with a linear projector has.
    _ACTIVATION_REGISTRY["linear"] = nn.Identity
