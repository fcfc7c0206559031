"""Finds each point's module in a transformers model, and records it with forward hooks."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from vlmtap.errors import BadRequestError

DEEPSTACK = "deepstack"
"""The hook for the features that Qwen3-VL adds to its first blocks' outputs, concatenated. It is no point."""

# Each part's module, under the names that different architectures give it.
_DECODER_PARTS = {
    "attn": ("self_attn", "linear_attn"),
    "router": ("mlp.gate", "router.proj"),
    "mlp": ("mlp",),
    "q": ("self_attn.q_proj",),
    "k": ("self_attn.k_proj",),
    "v": ("self_attn.v_proj",),
    "gate": ("mlp.gate_proj",),
    "up": ("mlp.up_proj",),
    "gate_act": ("mlp.act_fn",),
}
_DECODER_INPUTS = {
    "mid": ("pre_feedforward_layernorm", "post_attention_layernorm"),
    "mlp_act": ("mlp.down_proj",),
}
_VISION_PARTS = {
    "norm1": ("layer_norm1", "layernorm_before", "norm1", "attention_norm", "input_layernorm"),
    "attn": ("self_attn", "attention", "attn"),
    "norm2": ("layer_norm2", "layernorm_after", "norm2", "ffn_norm", "pre_feedforward_layernorm"),
    "mlp": ("mlp", "feed_forward"),
}
_PROJECTORS = ("multi_modal_projector", "connector", "visual.merger", "embed_vision")
_TOWER_BLOCKS = ("encoder.layers", "encoder.layer", "blocks", "transformer.layers")


@contextmanager
def recording(model: Any, names: Iterable[str]) -> Iterator[dict[str, list[torch.Tensor]]]:
    """Record the named points inside the block. Yields a list for each, with one tensor per module call."""
    calls: dict[str, list[torch.Tensor]] = {name: [] for name in names}
    with ExitStack() as hooks:
        for name, seen in calls.items():
            if name == DEEPSTACK:
                module, keep = model.get_decoder(), _keep_deepstack
            elif name.endswith(".attention"):
                module, keep = locate(model, name.replace(".attention", ".attn"))[0], _keep_weights
                hooks.enter_context(_eager_attention(model.get_decoder()))
            else:
                module, is_input = locate(model, name)
                keep = _keep_input if is_input else _keep_output
            hooks.enter_context(module.register_forward_hook(partial(keep, seen), with_kwargs=True))
        yield calls


@contextmanager
def _eager_attention(decoder: Any) -> Iterator[None]:
    """Switch to eager attention inside the block, since no other implementation returns its weights."""
    before = decoder.config._attn_implementation
    decoder.set_attn_implementation("eager")
    try:
        yield
    finally:
        decoder.set_attn_implementation(before)


def _keep_weights(seen: list[torch.Tensor], module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
    seen.append(output[1][0].clone())


def _keep_output(seen: list[torch.Tensor], module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
    seen.append((output[0] if isinstance(output, tuple) else output).clone())


def _keep_input(seen: list[torch.Tensor], module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
    seen.append((args[0] if args else kwargs["hidden_states"]).clone())


def _keep_deepstack(seen: list[torch.Tensor], module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
    if (levels := kwargs.get("deepstack_visual_embeds")) is not None:
        seen.append(torch.cat(list(levels), dim=-1))


def locate(model: Any, name: str) -> tuple[nn.Module, bool]:
    """The point's module, and whether the point is its input rather than its output."""

    def find(parent: nn.Module, *paths: str) -> Any:
        modules = dict(parent.named_modules())
        for path in paths:
            if path in modules:
                return modules[path]
        raise BadRequestError(f"cannot find {name} in transformers' {type(model).__name__}; drop that tap")

    decoder = model.get_decoder()
    match name.split("."):
        case ["embed"]:
            return find(decoder, "layers.0"), True
        case ["final"]:
            return find(decoder, "norm"), False
        case ["layer", block]:
            return find(decoder, f"layers.{block}"), False
        case ["layer", block, part] if part in _DECODER_INPUTS:
            return find(find(decoder, f"layers.{block}"), *_DECODER_INPUTS[part]), True
        case ["layer", block, part]:
            return find(find(decoder, f"layers.{block}"), *_DECODER_PARTS.get(part, (part,))), False
        case ["projector"]:
            return find(model.base_model, *_PROJECTORS), False
        case ["vision", block, *parts]:
            tower = find(model.base_model, "vision_tower", "vision_model", "visual")
            module = find(tower, *(f"{blocks}.{block}" for blocks in _TOWER_BLOCKS))
            return (find(module, *_VISION_PARTS.get(parts[0], ())) if parts else module), False
    return find(model), False
