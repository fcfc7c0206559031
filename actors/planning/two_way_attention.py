"""Refuses models whose bidirectional attention vLLM would not reproduce exactly."""

from vlmtap.actors.families.base import Family
from vlmtap.errors import UsageError

_OVER_THE_PROMPT = ("paligemma", "colpali")
_WITHIN_AN_IMAGE = ("gemma3", "bagel", "molmo2", "moondream3")


def check_attention(family: Family) -> None:
    config, kind = family.config, family.config.model_type
    if kind in _OVER_THE_PROMPT:
        raise UsageError(
            f"{kind} attends both ways over its whole prompt, and vLLM only within an image, so its features "
            "would differ from transformers' on any device; use transformers for this model"
        )
    both_ways = getattr(family.text_config, "use_bidirectional_attention", None) is True
    if both_ways or getattr(family.text_config, "is_causal", True) is False:
        raise UsageError(f"this {kind} attends both ways over its whole prompt; use transformers for it")
    two_way = (
        getattr(config, "is_mm_prefix_lm", kind in _WITHIN_AN_IMAGE)
        or getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision"
    )
    if two_way and not family.two_way_blocks:
        raise UsageError(
            f"{kind}'s image tokens attend to each other both ways, and vLLM can cut an image between two "
            "steps; it needs a family file that names its two_way_blocks, as docs/extending.md shows"
        )
