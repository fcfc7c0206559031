"""What vLLM lacks. It calls `register` in each of its processes, as a general plugin."""


def register() -> None:
    from torch import nn
    from vllm import ModelRegistry
    from vllm.model_executor.layers.activation import _ACTIVATION_REGISTRY

    from vlmtap.actors.engine.last_words import report_last_words

    report_last_words()
    # By name, so that a process which never loads the model does not import it.
    ModelRegistry.register_model(
        "TarsierForConditionalGeneration", f"{__name__}.tarsier:TarsierForConditionalGeneration"
    )
    # transformers' name for no activation, which a LLaVA with a linear projector has.
    _ACTIVATION_REGISTRY["linear"] = nn.Identity
