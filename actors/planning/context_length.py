"""Chooses an engine's context length, and checks how it affects rotary embeddings."""

from typing import Any

from vlmtap.errors import UsageError

FIT_TO_MEMORY = -1
"""vLLM's `max_model_len` for the model's whole context, or as much of it as the KV cache holds."""

# Longer contexts cost KV-cache memory that few extraction jobs use.
_GPU_DEFAULT, _CPU_DEFAULT = 16384, 8192


def choose_context_length(text_config: Any, asked: int | None, gpu: bool) -> int:
    """Return the most tokens that a request may have.

    Unless one is `asked`, vLLM may lower it to fit memory.
    """
    trained = getattr(text_config, "max_position_embeddings", 2048)
    if asked is None or asked == FIT_TO_MEMORY:
        longest = _short_rope_length(text_config) or trained
        return longest if asked else min(longest, _GPU_DEFAULT if gpu else _CPU_DEFAULT)
    if asked > trained and _rope(text_config, "dynamic"):
        raise UsageError(
            f"past {trained} tokens this model rescales its rotary embedding for each length, which vLLM "
            f"cannot follow; set max_model_len to {trained} or less"
        )
    return asked


def rope_identity(text_config: Any, context_length: int) -> dict[str, str]:
    """Return what a store records about the context length, which matters only under LongRoPE."""
    if (short := _short_rope_length(text_config)) is None:
        return {}
    return {"longrope_factors": "short" if context_length <= short else "long"}


def _short_rope_length(text_config: Any) -> int | None:
    """Return the length past which LongRoPE uses its long factors, or None for a model without LongRoPE.

    transformers compares it with each prompt's length, but vLLM with the engine's context length.
    """
    rope = _rope(text_config, "longrope")
    return rope and rope.get("original_max_position_embeddings", text_config.max_position_embeddings)


def _rope(text_config: Any, rope_type: str) -> Any:
    """Return the config's RoPE parameters if they are of this type, or else None."""
    parameters = getattr(text_config, "rope_parameters", None) or {}
    # A model with several kinds of layer has parameters for each kind.
    kinds = [parameters, *(value for value in parameters.values() if isinstance(value, dict))]
    return next((kind for kind in kinds if kind.get("rope_type") == rope_type), None)
