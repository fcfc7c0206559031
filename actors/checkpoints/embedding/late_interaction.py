"""The recipes of ColPali-style models, which give a vector for each token.

Images keep Qwen-VL's rotary positions, as in colpali-engine. ColQwen2's port in transformers 5 drops them.
"""

from dataclasses import replace
from typing import Any

from transformers import AutoImageProcessor

from vlmtap.actors.checkpoints.source import ModelSource
from vlmtap.types.embedding import EmbeddingRecipe, PromptTemplates

QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"

_PROJECTED = "final:prompt+head[embedding_1]"
_QWEN_REQUEST = f"<|im_start|>user\n{QWEN_IMAGE}Describe the image."
_QWEN_END = "<|im_end|><|endoftext|>"
_QWEN_PADDING = "<|endoftext|>"
_OPS_PAGE = f"{_QWEN_REQUEST}<|im_end|><|im_start|>assistant\n<|endoftext|>"
_SMOL_PAGE = "<|im_start|>User:<image>Describe the image.<end_of_utterance>\nAssistant:"
_QUERY_PADDING = 10
_TOMORO_IMAGE_TOKENS = 1280


def late_interaction_recipe(source: ModelSource, config: dict[str, Any], folder: str) -> EmbeddingRecipe:
    """Return a retriever's recipe. `source` has its own processor's files, and `folder` the plain ones."""
    architecture, saved = config["architectures"][0], source.json("processor_config.json")
    if architecture == "ColQwen2ForRetrieval":
        padding = source.json("tokenizer_config.json").get("pad_token") or _QWEN_PADDING
        end = (padding["content"] if isinstance(padding, dict) else padding) * _QUERY_PADDING + "\n"
        page = saved.get("visual_prompt_prefix") or _QWEN_REQUEST + _QWEN_END
        return _recipe(page, saved.get("query_prefix") or "Query: ", end)
    if architecture == "ColIdefics3":
        return _recipe(_SMOL_PAGE, "", "<end_of_utterance>" * _QUERY_PADDING)
    if architecture == "OpsColQwen3Model":
        kept = f"+cols[..{config['dims']}]" if config.get("dims") else ""
        return replace(_recipe(_OPS_PAGE, "Query: "), tap=f"{_PROJECTED}{kept}+l2")
    if config["model_type"] == "colqwen3" and "embed_dim" in config:
        return _tomoro_recipe(saved, folder)
    return _recipe(_QWEN_REQUEST + _QWEN_END, "")  # colpali-engine's own classes


def _tomoro_recipe(saved: dict[str, Any], folder: str) -> EmbeddingRecipe:
    """TomoroAI's processor also takes a text beside an image, and sets its own limit on an image's size."""
    start = saved.get("visual_prompt_prefix", _QWEN_REQUEST)
    end = saved.get("visual_prompt_suffix", _QWEN_END)
    recipe = _recipe(start + end, saved.get("query_prefix") or "")
    templates = replace(recipe.query, both=f"{_literal(start)} {{text}}{_literal(end)}")
    images = AutoImageProcessor.from_pretrained(folder)
    most_pixels = _TOMORO_IMAGE_TOKENS * (images.patch_size * images.merge_size) ** 2
    return replace(
        recipe,
        query=templates,
        document=templates,
        processor_args={"size": {"shortest_edge": images.size["shortest_edge"], "longest_edge": most_pixels}},
        strips_text=True,
    )


def _recipe(page: str, query_start: str, query_end: str = _QWEN_PADDING * _QUERY_PADDING) -> EmbeddingRecipe:
    query = PromptTemplates(f"{_literal(query_start)}{{text}}{_literal(query_end)}", _literal(page))
    return EmbeddingRecipe(f"{_PROJECTED}+l2", query, PromptTemplates(image=_literal(page)))


def _literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
