"""Builds a model's catalog of points from its family and its decoder table."""

from dataclasses import replace

from vlmtap.actors.checkpoints.checkpoint import Pooler
from vlmtap.actors.families import Family, VisionFamily
from vlmtap.actors.families.table import Site
from vlmtap.taps.shapes import HeadShape, OpSizes
from vlmtap.types.catalog import LOGPROB, Catalog, Point
from vlmtap.types.recipe import EMBEDDING, SCORE
from vlmtap.types.settings import DType

_REFUSED_MODULES = {
    r"(.*\.)?lm_head": "the engine runs it only on sampled rows; tap final instead, or final+logits",
    r".*\bembed_tokens": "the engine looks up tokens outside the model's forward pass; tap embed instead",
    r".*\.qkv_proj": "its columns depend on the number of ranks; tap layer.N.q, .k or .v",
    r".*\.gate_up_proj": "its columns depend on the number of ranks; tap mlp.gate_proj or mlp.up_proj",
    r".*\brotary_emb": "its output has no rows that belong to a request",
}


def build_catalog(
    family: Family, model: str, revision: str | None, dtype: DType, heads: dict[str, HeadShape]
) -> Catalog:
    """Return every point of the model, with the module paths that also name it."""
    op_sizes = OpSizes(family.text_config.hidden_size, family.text_config.vocab_size, heads)
    deepstack = getattr(getattr(family.config, "vision_config", None), "deepstack_visual_indexes", None) or ()
    catalog = Catalog(
        model,
        revision,
        dtype,
        {},
        {},
        refusals=dict(_REFUSED_MODULES),
        op_sizes=op_sizes,
        deepstack_blocks=len(deepstack),
    )
    if isinstance(family, VisionFamily):
        _add_tower(catalog, family)
    else:
        catalog.refusals[r"vision\..*|projector|image_embeds"] = (
            f"vlmtap has no family file for {model}, so it offers the decoder's points only; "
            "docs/extending.md shows how to add one"
            if family.takes_images
            else f"{model} is a text model and has no vision tower"
        )
    _add_decoder(catalog, family)
    catalog.points[LOGPROB] = Point(LOGPROB, 1, per_token=True)
    return catalog


def with_recipe(catalog: Catalog, pooler: Pooler, family: Family) -> Catalog:
    """Add the checkpoint's `embedding` or `score` to the catalog, and the reason why it lacks the other."""
    fixes = {
        EMBEDDING: "for one vector, tap final:last+l2 or final:image:mean+l2",
        SCORE: "for the logits of some answers, tap final:last+logits+cols[...]",
    }
    for point, fix in fixes.items():
        is_refused = pooler.refusal and point == pooler.refused_point
        cause = f"cannot be made: {pooler.refusal}" if is_refused else "is not defined by its authors"
        if pooler.recipe is None or pooler.recipe.point != point:
            catalog.refusals[rf"{point}(\..*)?"] = f"the {point} of {catalog.model} {cause}; {fix}"
    if pooler.recipe is None:
        # A checkpoint that defines an output never falls back on another one.
        return replace(catalog, default_tap=pooler.refused_point) if pooler.refusal else catalog
    recipe = replace(pooler.recipe, takes_images=family.takes_images)
    return replace(catalog, recipe=recipe, default_tap=recipe.point)


def refuse_attention(catalog: Catalog) -> None:
    """Remove the attention points, for an engine whose KV cache is quantised."""
    for name in [name for name, point in catalog.points.items() if point.is_attention and point.per_token]:
        del catalog.points[name]
    catalog.refusals[r"layer\.\d+\.attention"] = (
        "attention weights need keys that are not rounded; drop kv_cache_dtype"
    )


def _point(name: str, site: Site, per_token: bool) -> Point:
    width, head_size = site.width, site.head_size
    if site.attends:  # Its site reads the queries, which become one weight for each head.
        width, head_size = site.units, 1
    return Point(name, width, per_token, site.listed, site.editable, site.units, head_size)


def _add_tower(catalog: Catalog, family: VisionFamily) -> None:
    stacks = ["vision", *family.tower_blocks.spellings]
    catalog.block_counts.update(dict.fromkeys(stacks, family.vision_blocks))
    for name, site in family.tower_sites().items():
        catalog.points[name] = _point(name, site, per_token=False)
        catalog.aliases.update(dict.fromkeys(site.paths, name))


def _add_decoder(catalog: Catalog, family: Family) -> None:
    text = family.text_config
    # The generic path does not know what a multimodal model calls its decoder.
    roots = family.decoder.spellings if isinstance(family, VisionFamily) or not family.takes_images else ()
    stacks = ["layer", *(f"{root}.layers" for root in roots)]
    catalog.block_counts.update(dict.fromkeys(stacks, text.num_hidden_layers))
    if not family.table.known:
        catalog.refusals[r"layer\.\d+\..+"] = (
            f"the inside of a {text.model_type} block is not mapped; tap embed, layer.N or final"
        )
    else:
        _refuse_missing_parts(catalog, family)
    for name, site in family.table.sites().items():
        catalog.points[name] = _point(name, site, per_token=True)
        for root in roots:
            for path in site.paths:
                catalog.aliases.setdefault(f"{root}.{path}".removesuffix("."), name)
            if root not in family.decoder.transformers:
                catalog.aliases.update({f"{root}.{path}": name for path in site.engine_paths})


def _refuse_missing_parts(catalog: Catalog, family: Family) -> None:
    """Add a refusal for each part, such as `router`, that some or all of the blocks lack."""
    blocks = [family.table.block(index) for index in range(family.text_config.num_hidden_layers)]
    for part in sorted({"router"}.union(*blocks)):
        having = [str(index) for index, block in enumerate(blocks) if part in block]
        if lacking := [str(index) for index, block in enumerate(blocks) if part not in block]:
            catalog.refusals[rf"layer\.({'|'.join(lacking)})\.{part}"] = (
                f"that block has no {part}; tap those that have it, layer.{','.join(having)}.{part}"
                if having
                else f"{catalog.model} is no mixture of experts, or its router is not mapped"
            )
