"""Detects an embedding checkpoint by its files or its name, and returns its authors' recipe."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from vlmtap.actors.checkpoints.checkpoint import Embedder
from vlmtap.actors.checkpoints.convert.unwrapped import HEAD_FILE, TOKEN_HEADS
from vlmtap.actors.checkpoints.embedding.sentence_transformers import read_sentence_transformers
from vlmtap.actors.checkpoints.source import ModelSource
from vlmtap.errors import UsageError
from vlmtap.types.embedding import EmbeddingRecipe, PromptTemplates, ResizeRule

_LAST = "final:last+l2"
_TOKEN_VECTORS = "final:prompt+head[embedding_1]+l2"
_QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_QWEN_PAGE = f"<|im_start|>user\n{_QWEN_IMAGE}Describe the image.<|im_end|><|endoftext|>"
_SMOL_PAGE = "<|im_start|>User:<image>Describe the image.<end_of_utterance>\nAssistant:"
_QUERY_PADDING = 10


def find_embedder(
    model: ModelSource, adapter: ModelSource | None, config: dict[str, Any], folder: str
) -> Embedder:
    """Return the checkpoint's own embedding, if any. `folder` is its path after any conversion."""
    architectures, named = config.get("architectures") or [""], adapter or model
    name = Path(named.name).name.lower()
    if architectures[0] in TOKEN_HEADS:
        head = {"embedding_1": str(Path(folder, HEAD_FILE))}
        return Embedder(_late_interaction(model, architectures[0]), head)
    if "GmeQwen2VL" in architectures or (name.startswith("gme-") and config["model_type"] == "qwen2_vl"):
        return Embedder(_gme(config))
    try:
        listed = next(filter(None, map(read_sentence_transformers, dict.fromkeys([named, model]))), None)
    except UsageError as error:
        listed = Embedder(refusal=str(error))
    if listed and listed.recipe:
        return listed
    if "qwen3-vl-embedding" in name:
        recipe = _qwen3_vl_embedding()
    elif name.startswith("e5-v") and config["model_type"] == "llava_next":
        recipe = _e5_v()
    elif "vlm2vec" in name and config["model_type"] in ("qwen2_vl", "llava_next"):
        recipe = _vlm2vec(config["model_type"])
    else:
        return listed or Embedder()
    return Embedder(recipe)


def _qwen3_vl_embedding() -> EmbeddingRecipe:
    wording, resizing = PromptTemplates(instruction="Represent the user's input."), ResizeRule(32, 4, 1800)
    return EmbeddingRecipe(
        _LAST,
        wording,
        wording,
        chat={"add_generation_prompt": True},
        processor_args=resizing.processor_args,
        most_tokens=8192,
        resizing=resizing,
        tidies_turns=True,
        video_sampling="one frame a second, and at most 64",
    )


def _gme(config: dict[str, Any]) -> EmbeddingRecipe:
    """Return GME's recipe. Its code resizes twice, and uses 1-D positions since it omits the image grid."""
    turns = "<|im_start|>system\n{instruction}<|im_end|>\n<|im_start|>user\n{images}{text}<|im_end|>\n"
    template = f"{turns}<|im_start|>assistant\n<|endoftext|>"
    wording = PromptTemplates(template, template, template, "You are a helpful assistant.")
    second = ResizeRule(28, config.get("min_image_tokens", 256), config.get("max_image_tokens", 1280))
    return EmbeddingRecipe(
        _LAST,
        wording,
        wording,
        _QWEN_IMAGE,
        flat_positions=True,
        processor_args=second.processor_args,
        most_tokens=config.get("max_length") or 1800,
        resizing=ResizeRule(28, 4, 16384),
    )


def _e5_v() -> EmbeddingRecipe:
    def summary(given: str, kind: str) -> str:
        return (
            f"<|start_header_id|>user<|end_header_id|>\n\n{given}\nSummary above {kind} in one word: "
            "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n \n"
        )

    wording = PromptTemplates(summary("{text}", "sentence"), summary("{images}", "image"))
    return EmbeddingRecipe(_LAST, wording, wording, "<image>")


def _vlm2vec(model_type: str) -> EmbeddingRecipe:
    """Return VLM2Vec's recipe.

    Its prompts have no start-of-image token, so its Qwen2-VL finds no image and uses 1-D positions.
    """
    asking = "{images} Represent the given image"
    document = PromptTemplates("{text}", f"{asking}.", f"{asking} with the following question: {{text}}")
    query = replace(
        document,
        text="Find me an everyday image that matches the given caption: {text}",
        image="{images} Find a day-to-day image that looks similar to the provided image.",
    )
    recipe = EmbeddingRecipe(_LAST, query, document, "<image>", flat_positions=True)
    if model_type == "qwen2_vl":
        return replace(
            recipe, image_mark="<|image_pad|>", processor_args=ResizeRule(28, 4, 1280).processor_args
        )
    return recipe


def _late_interaction(model: ModelSource, architecture: str) -> EmbeddingRecipe:
    """Return the recipe of a ColPali-style model, which has a vector for each token.

    Images keep Qwen-VL's rotary positions, as in colpali-engine. The port in transformers 5 drops them.
    """
    if architecture == "ColQwen2ForRetrieval":  # transformers' own; the others are colpali-engine's.
        saved = model.json("processor_config.json")
        padding = model.json("tokenizer_config.json").get("pad_token") or "<|endoftext|>"
        page, start = saved.get("visual_prompt_prefix") or _QWEN_PAGE, saved.get("query_prefix") or "Query: "
        end = (padding["content"] if isinstance(padding, dict) else padding) * _QUERY_PADDING + "\n"
    elif architecture == "ColIdefics3":
        page, start, end = _SMOL_PAGE, "", "<end_of_utterance>" * _QUERY_PADDING
    else:
        page, start, end = _QWEN_PAGE, "", "<|endoftext|>" * _QUERY_PADDING
    page, start, end = (text.replace("{", "{{").replace("}", "}}") for text in (page, start, end))
    query = PromptTemplates(f"{start}{{text}}{end}", page)
    return EmbeddingRecipe(_TOKEN_VECTORS, query, PromptTemplates(image=page))
