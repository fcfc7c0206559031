"""What an embedding checkpoint's authors define, known by its files or else by its name."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from vlmtap.actors.model.checkpoints.checkpoint import Embedder
from vlmtap.actors.model.checkpoints.module_list import read_module_list
from vlmtap.actors.model.checkpoints.source import ADAPTER_CONFIG, Source
from vlmtap.actors.model.checkpoints.unwrapped import HEAD_FILE, TOKEN_HEADS
from vlmtap.embedding import Recipe, Wording
from vlmtap.errors import UsageError, VlmtapError

_LAST = "final:last+l2"
_TOKEN_VECTORS = "final:prompt+head[embedding_1]+l2"
_QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_QWEN_PAGE = f"<|im_start|>user\n{_QWEN_IMAGE}Describe the image.<|im_end|><|endoftext|>"
_SMOL_PAGE = "<|im_start|>User:<image>Describe the image.<end_of_utterance>\nAssistant:"
_QUERY_PADDING = 10


def find_embedder(model: Source, adapter: Source | None, config: dict[str, Any], folder: str) -> Embedder:
    """`folder` is the checkpoint's, once it is converted."""
    architectures, named = config.get("architectures") or [""], adapter or model
    name = Path(named.name).name.lower()
    if architectures[0] in TOKEN_HEADS:
        head = {"embedding_1": str(Path(folder, HEAD_FILE))}
        return Embedder(_late_interaction(model, architectures[0]), head, is_default=True)
    if "GmeQwen2VL" in architectures or (name.startswith("gme-") and config["model_type"] == "qwen2_vl"):
        return Embedder(_gme())
    try:
        listed = next(filter(None, map(read_module_list, dict.fromkeys([named, model]))), None)
    except (UsageError, VlmtapError) as error:
        listed = Embedder(refusal=str(error))
    if listed and listed.recipe:
        return listed
    if "qwen3-vl-embedding" in name:
        wording = Wording(instruction="Represent the user's input.")
        recipe = Recipe(_LAST, wording, wording, chat={"add_generation_prompt": True})
    elif name.startswith("e5-v") and config["model_type"] == "llava_next":
        recipe = _e5_v()
    elif "vlm2vec" in name and config["model_type"] in ("qwen2_vl", "llava_next"):
        if adapter is None and model.file(ADAPTER_CONFIG):
            return Embedder(refusal=f"its adapter is not applied; add --adapter {model.name}")
        recipe = _vlm2vec("<|image_pad|>" if config["model_type"] == "qwen2_vl" else "<image>")
    else:
        return listed or Embedder()
    return Embedder(recipe, is_default=adapter is not None)


def _gme() -> Recipe:
    turns = "<|im_start|>system\n{instruction}<|im_end|>\n<|im_start|>user\n{images}{text}<|im_end|>\n"
    template = f"{turns}<|im_start|>assistant\n<|endoftext|>"
    wording = Wording(template, template, template, "You are a helpful assistant.")
    size = {"shortest_edge": 256 * 28**2, "longest_edge": 1280 * 28**2}
    recipe = Recipe(_LAST, wording, wording, _QWEN_IMAGE, flat_positions=True)
    return replace(recipe, processor_args={"size": size}, most_tokens=1800)


def _e5_v() -> Recipe:
    def summary(given: str, kind: str) -> str:
        return (
            f"<|start_header_id|>user<|end_header_id|>\n\n{given}\nSummary above {kind} in one word: "
            "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n \n"
        )

    wording = Wording(summary("{text}", "sentence"), summary("{images}", "image"))
    return Recipe(_LAST, wording, wording, "<image>")


def _vlm2vec(image: str) -> Recipe:
    """With no start-of-image token in its prompts, its Qwen2-VL finds no image to give positions to."""
    asking = "{images} Represent the given image"
    document = Wording("{text}", f"{asking}.", f"{asking} with the following question: {{text}}")
    query = replace(
        document,
        text="Find me an everyday image that matches the given caption: {text}",
        image="{images} Find a day-to-day image that looks similar to the provided image.",
    )
    return Recipe(_LAST, query, document, image, flat_positions=True)


def _late_interaction(model: Source, architecture: str) -> Recipe:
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
    query = Wording(f"{start}{{text}}{end}", page)
    flat = architecture == "ColQwen2ForRetrieval"
    return Recipe(_TOKEN_VECTORS, query, Wording(image=page), flat_positions=flat)
