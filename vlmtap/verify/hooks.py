"""Finds each point's module in a transformers model, and records it with forward hooks."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from vlmtap.errors import BadRequestError
from vlmtap.verify.attention import eager_attention, keeping_weights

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
    "z": ("self_attn.o_proj",),
}
_VISION_PARTS = {
    "norm1": ("layer_norm1", "layernorm_before", "norm1", "attention_norm", "input_layernorm"),
    "attn": ("self_attn", "attention", "attn"),
    "norm2": ("layer_norm2", "layernorm_after", "norm2", "ffn_norm", "pre_feedforward_layernorm"),
    "mlp": ("mlp", "feed_forward"),
}
_PROJECTORS = ("multi_modal_projector", "connector", "visual.merger", "embed_vision")
_TOWERS = ("vision_tower", "vision_model", "visual")
_TOWER_BLOCKS = ("encoder.layers", "encoder.layer", "blocks", "transformer.layers")


@contextmanager
def recording(model: Any, names: Iterable[str]) -> Iterator[dict[str, list[torch.Tensor]]]:
    """Record the named points inside the block. Yields a list for each, with one tensor per module call."""
    calls: dict[str, list[torch.Tensor]] = {name: [] for name in names}
    with ExitStack() as hooks:
        for name, seen in calls.items():
            if name.startswith("vision.") and name.endswith(".attention"):
                hooks.enter_context(eager_attention(_tower(model)))
                hooks.enter_context(keeping_weights(attention_module(model, name), seen))
                continue
            if name == DEEPSTACK:
                module, keep = model.get_decoder(), _keep_deepstack
            elif name.endswith(".attention"):
                module, keep = attention_module(model, name), _keep_weights
                hooks.enter_context(eager_attention(model.get_decoder()))
            else:
                module, is_input = locate(model, name)
                keep = _keep_input if is_input else _keep_output
            hooks.enter_context(module.register_forward_hook(partial(keep, seen), with_kwargs=True))
        yield calls


def attention_module(model: Any, point: str) -> nn.Module:
    """The module that computes the weights of `layer.N.attention` or `vision.N.attention`."""
    return locate(model, point.replace(".attention", ".attn"))[0]


def _tower(model: Any) -> nn.Module:
    return next(module for name, module in model.base_model.named_children() if name in _TOWERS)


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
            module = find(
                find(model.base_model, *_TOWERS), *(f"{blocks}.{block}" for blocks in _TOWER_BLOCKS)
            )
            return (find(module, *_VISION_PARTS.get(parts[0], ())) if parts else module), False
    return find(model), False
