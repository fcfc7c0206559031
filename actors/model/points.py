"""A model's catalog, worked out from its point table."""

from vlmtap.actors.families import Family, VisionFamily
from vlmtap.catalog import Catalog, Point
from vlmtap.settings import DType

_REFUSED_MODULES = {
    r"(.*\.)?lm_head": "the engine computes logits only for the rows that it samples; tap final instead",
    r".*\bembed_tokens": "the engine looks up tokens outside the model's forward pass; tap embed instead",
    r".*\.qkv_proj": "its columns depend on the number of ranks; tap layer.N.q, .k or .v",
    r".*\.gate_up_proj": "its columns depend on the number of ranks; tap mlp.gate_proj or mlp.up_proj",
    r".*\brotary_emb": "its output has no rows that belong to a request",
}


def build_catalog(family: Family, model: str, revision: str | None, dtype: DType) -> Catalog:
    catalog = Catalog(model, revision, dtype, {}, {}, refusals=dict(_REFUSED_MODULES))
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
    return catalog


def _add_tower(catalog: Catalog, family: VisionFamily) -> None:
    stacks = ["vision", *family.tower_blocks.spellings]
    catalog.block_counts.update(dict.fromkeys(stacks, family.vision_blocks))
    for name, site in family.tower_sites().items():
        catalog.points[name] = Point(name, site.width, per_token=False, listed=site.listed)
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
    for name, site in family.table.sites().items():
        catalog.points[name] = Point(name, site.width, per_token=True, listed=site.listed)
        for root in roots:
            for path in site.paths:
                catalog.aliases.setdefault(f"{root}.{path}".removesuffix("."), name)
            if root not in family.decoder.transformers:
                catalog.aliases.update({f"{root}.{path}": name for path in site.engine_paths})
