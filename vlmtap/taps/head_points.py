"""Checks that an autoencoder is applied to the point that it was trained on.

Its files name that point as a TransformerLens hook or as a module path. Both are translated here.
"""

import re
from collections.abc import Collection, Mapping

from vlmtap.errors import BadRequestError
from vlmtap.taps.shapes import HeadShape

ANY_POINT = "@any"
"""A suffix for a head's path that switches this check off."""

_HOOK = re.compile(r"blocks\.(?P<block>\d+)\.(?P<part>(\w+\.)?hook_\w+)")
_DECODER = r"((model|language_model|text_model|transformer|gpt_neox)\.)*"
_MODULE = re.compile(rf"{_DECODER}(layers|h)\.(?P<block>\d+)(\.(?P<part>.+))?")
_BLOCK_ONLY = re.compile(r"layer_(?P<block>\d+)")
_OUTSIDE_BLOCKS = {"embed": f"hook_embed|{_DECODER}embed_tokens", "final": f"{_DECODER}norm"}
_BLOCK_INPUTS = ("hook_resid_pre", "input", "input_layernorm.input")

# For each suffix of `layer.N`, the hook names and module paths that mean that point.
_SPELLINGS = {
    "": ("", "hook_resid_post"),
    ".mid": ("hook_resid_mid", "hook_mlp_in"),
    ".attn": ("hook_attn_out", "self_attn", "self_attn.o_proj"),
    ".mlp": ("hook_mlp_out", "mlp", "mlp.down_proj"),
    ".mlp_act": ("mlp.hook_post", "mlp.down_proj.input"),
    ".gate": ("mlp.hook_pre", "mlp.gate_proj"),
    ".up": ("mlp.hook_pre_linear", "mlp.up_proj"),
    ".gate_act": ("mlp.act_fn",),
    ".q": ("attn.hook_q", "self_attn.q_proj"),
    ".k": ("attn.hook_k", "self_attn.k_proj"),
    ".v": ("attn.hook_v", "self_attn.v_proj"),
    ".z": ("attn.hook_z", "self_attn.o_proj.input"),
    ".input_layernorm": ("self_attn.input",),
    ".post_attention_layernorm": ("mlp.hook_in", "mlp.input"),
}
_PARTS = {spelling: part for part, spellings in _SPELLINGS.items() for spelling in spellings}
# Gemma also normalises the output of each sub-block, and TransformerLens hooks it after that norm.
_PARTS_WITH_FOUR_NORMS = _PARTS | {
    "hook_attn_out": ".post_attention_layernorm",
    "hook_mlp_out": ".post_feedforward_layernorm",
    "mlp.hook_in": ".pre_feedforward_layernorm",
    "mlp.input": ".pre_feedforward_layernorm",
}


def check_head_point(
    name: str, head: HeadShape, point: str, points: Collection[str], aliases: Mapping[str, str]
) -> None:
    """Raise BadRequestError if the head was trained on a point other than `point`."""
    if head.trained_on is None:
        return
    if only := _BLOCK_ONLY.fullmatch(head.trained_on):
        expected = f"layer.{int(only['block'])}"
        if f"{point}.".startswith(f"{expected}."):
            return
    elif (expected := _translate(head.trained_on, points, aliases)) == point:
        return
    override = f"to apply it to {point} all the same, give it as {name}=PATH{ANY_POINT}"
    fix = (
        f"tap {_as_typed(expected, aliases)}, or, {override}"
        if expected in points
        else f"that is no point of this model; {override}"
    )
    raise BadRequestError(f"the head {name} was trained on {head.trained_on}; {fix}")


def _translate(place: str, points: Collection[str], aliases: Mapping[str, str]) -> str:
    """Translate a hook name or a module path into the name of a point. The model may lack that point."""
    place = place.removesuffix(".output")
    for point, pattern in _OUTSIDE_BLOCKS.items():
        if re.fullmatch(pattern, place):
            return point
    match = _HOOK.fullmatch(place) or _MODULE.fullmatch(place)
    if match is None:  # It may be in the tower. sparsify's paths start at the model without its head.
        return aliases.get(place) or aliases.get(f"model.{place}") or place
    block, part = int(match["block"]), match["part"] or ""
    if part in _BLOCK_INPUTS:
        return f"layer.{block - 1}" if block else "embed"
    parts = _PARTS_WITH_FOUR_NORMS if f"layer.{block}.post_feedforward_layernorm" in points else _PARTS
    return f"layer.{block}{parts.get(part, f'.{part}')}"


def _as_typed(point: str, aliases: Mapping[str, str]) -> str:
    """Return the point as a user must write it.

    A block's norms and the halves of its MLP need module paths.
    """
    if not point.endswith(("_layernorm", ".gate", ".up", ".gate_act")):
        return point
    return next((path for path, name in aliases.items() if name == point), point)
