"""A model's catalog of points, worked out from its config alone."""

from typing import Any

from vlmtap.actors.families import Family, Paths, VisionFamily
from vlmtap.catalog import Catalog, Point
from vlmtap.settings import DType

# Decoders whose blocks are norm, attention, norm and gated MLP, under Llama's module names.
_LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text")

_BLOCK_MODULES = {
    "input_layernorm": "input_layernorm",
    "self_attn": "attn",
    "self_attn.q_proj": "q",
    "self_attn.k_proj": "k",
    "self_attn.v_proj": "v",
    "self_attn.o_proj": "attn",
    "post_attention_layernorm": "post_attention_layernorm",
    "mlp": "mlp",
    "mlp.gate_proj": "gate",
    "mlp.up_proj": "up",
    "mlp.down_proj": "mlp",
}
_LISTED_PARTS = ("attn", "mid", "mlp", "mlp_act", "q", "k", "v")
_REFUSED_MODULES = {
    r"(.*\.)?lm_head": "the engine computes logits only for the rows that it samples; tap final instead",
    r".*\bembed_tokens": "the engine looks up tokens outside the model's forward pass; tap embed instead",
    r".*\.qkv_proj": "its columns depend on the number of ranks; tap layer.N.q, .k or .v",
    r".*\.gate_up_proj": "its columns depend on the number of ranks; tap mlp.gate_proj or mlp.up_proj",
    r".*\brotary_emb": "its output has no rows that belong to a request",
}


def is_llama_like(text_config: Any) -> bool:
    return text_config.model_type in _LLAMA_LIKE


def kv_heads(text_config: Any) -> int:
    return getattr(text_config, "num_key_value_heads", None) or text_config.num_attention_heads


def head_size(text_config: Any) -> int:
    return (
        getattr(text_config, "head_dim", None) or text_config.hidden_size // text_config.num_attention_heads
    )


def build_catalog(family: Family, model: str, revision: str | None, dtype: DType) -> Catalog:
    catalog = Catalog(model, revision, dtype, {}, {}, refusals=dict(_REFUSED_MODULES))
    if isinstance(family, VisionFamily):
        _add_tower(catalog, family)
    else:
        catalog.refusals[r"vision\..*|projector|image_embeds"] = (
            f"vlmtap has no family file for {model}, so it offers the decoder's points only; "
            "docs/models.md shows how to add one"
            if family.takes_images
            else f"{model} is a text model and has no vision tower"
        )
    _add_decoder(catalog, family)
    return catalog


def _spellings(paths: Paths) -> list[str]:
    return list(dict.fromkeys([paths.engine, *paths.transformers]))


def _add_tower(catalog: Catalog, family: VisionFamily) -> None:
    stacks = _spellings(family.tower_blocks)
    catalog.block_counts.update(dict.fromkeys(["vision", *stacks], family.vision_blocks))
    for block in range(family.vision_blocks):
        parts = {f".{part}": f".{module}" for part, module in family.block_parts.items()}
        for part, module in {"": "", **parts}.items():
            name = f"vision.{block}{part}"
            catalog.points[name] = Point(name, family.vision_width, per_token=False, listed=not part)
            catalog.aliases.update({f"{stack}.{block}{module}": name for stack in stacks})
    catalog.points["projector"] = Point("projector", family.text_config.hidden_size, per_token=False)
    catalog.points["image_embeds"] = Point("image_embeds", family.embeds_width, per_token=False)
    catalog.aliases.update(dict.fromkeys(_spellings(family.projector), "projector"))


def _add_decoder(catalog: Catalog, family: Family) -> None:
    text = family.text_config
    width, blocks = text.hidden_size, text.num_hidden_layers
    # The generic path does not know what a multimodal model calls its decoder.
    named = isinstance(family, VisionFamily) or not family.takes_images
    roots = _spellings(family.decoder) if named else []
    parts = _part_widths(text)
    if not parts:
        catalog.refusals[r"layer\.\d+\..+"] = (
            f"the inside of a {text.model_type} block is not mapped; tap embed, layer.N or final"
        )
    catalog.block_counts.update(dict.fromkeys(["layer", *(f"{root}.layers" for root in roots)], blocks))
    catalog.points["embed"] = Point("embed", width, per_token=True)
    for block in range(blocks):
        layer = f"layer.{block}"
        catalog.points[layer] = Point(layer, width, per_token=True)
        for part, part_width in parts.items():
            name = f"{layer}.{part}"
            catalog.points[name] = Point(name, part_width, per_token=True, listed=part in _LISTED_PARTS)
        for root in roots:
            path = f"{root}.layers.{block}"
            catalog.aliases[path] = layer
            # transformers' act_fn activates the gate; vLLM's also multiplies it by the up projection.
            modules = {
                **_BLOCK_MODULES,
                "mlp.act_fn": "gate_act" if root in family.decoder.transformers else "mlp_act",
            }
            catalog.aliases.update(
                {f"{path}.{m}": f"{layer}.{part}" for m, part in modules.items() if part in parts}
            )
    catalog.points["final"] = Point("final", width, per_token=True)
    catalog.aliases.update({path: "final" for root in roots for path in (root, f"{root}.norm")})


def _part_widths(text: Any) -> dict[str, int]:
    if not is_llama_like(text):
        return {}
    residual = ("attn", "mid", "mlp", "input_layernorm", "post_attention_layernorm")
    return {
        **dict.fromkeys(residual, text.hidden_size),
        **dict.fromkeys(("mlp_act", "gate", "up", "gate_act"), text.intermediate_size),
        "q": text.num_attention_heads * head_size(text),
        **dict.fromkeys(("k", "v"), kv_heads(text) * head_size(text)),
    }
