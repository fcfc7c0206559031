"""Detects an embedding checkpoint by its files or its name, and returns its authors' recipe."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from vlmtap.actors.checkpoints.checkpoint import Pooler
from vlmtap.actors.checkpoints.convert.own_head import RETRIEVER_HEADS
from vlmtap.actors.checkpoints.embedding.late_interaction import QWEN_IMAGE, late_interaction_recipe
from vlmtap.actors.checkpoints.embedding.sentence_transformers import read_sentence_transformers
from vlmtap.actors.checkpoints.source import ModelSource
from vlmtap.errors import UsageError
from vlmtap.types.embedding import EmbeddingRecipe, PromptTemplates
from vlmtap.types.recipe import ResizeRule

_LAST = "final:last+l2"


def find_embedder(sources: list[ModelSource], config: dict[str, Any], folder: str) -> Pooler:
    """Return the checkpoint's own embedding, if any.

    `sources` are any adapter and then the model. `folder` is the model's path after any conversion.
    """
    architectures, name = config.get("architectures") or [""], Path(sources[0].name).name.lower()
    if layers := RETRIEVER_HEADS.get(architectures[0]):
        source = next((one for one in sources if one.has("processor_config.json")), sources[-1])
        heads = {layer.name: str(Path(folder, layer.file)) for layer in layers}
        return Pooler(late_interaction_recipe(source, config, folder), heads)
    if "GmeQwen2VL" in architectures or (name.startswith("gme-") and config["model_type"] == "qwen2_vl"):
        return Pooler(_gme(config))
    try:
        listed = next(filter(None, map(read_sentence_transformers, sources)), None)
    except UsageError as error:
        listed = Pooler(refusal=str(error))
    if listed and listed.recipe:
        return listed
    if "qwen3-vl-embedding" in name:
        recipe = _qwen3_vl_embedding()
    elif name.startswith("e5-v") and config["model_type"] == "llava_next":
        recipe = _e5_v()
    elif "vlm2vec" in name and config["model_type"] in ("qwen2_vl", "llava_next"):
        recipe = _vlm2vec(config["model_type"])
    else:
        return listed or Pooler()
    return Pooler(recipe)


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
        QWEN_IMAGE,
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
