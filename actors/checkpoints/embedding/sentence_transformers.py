"""Reads an embedding recipe from sentence-transformers' `modules.json` and the files that it lists."""

import json
from dataclasses import replace
from typing import Any

from vlmtap.actors.checkpoints.checkpoint import Embedder
from vlmtap.actors.checkpoints.source import ModelSource
from vlmtap.errors import UsageError
from vlmtap.types.embedding import EmbeddingRecipe, PromptTemplates

MODULE_LIST = "modules.json"

_POOLS = {"lasttoken": "last", "mean": "prompt+mean", "max": "prompt+max", "cls": "..1/last"}
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")
# Any other setting of the first module could change its tokens or its output.
_FOLLOWED = {"max_seq_length", "modality_config", "processing_kwargs", "module_output_name", "unpad_inputs"}


def read_sentence_transformers(source: ModelSource) -> Embedder | None:
    """Return the embedding that `modules.json` defines, or None if there is no such file.

    Raise UsageError if vlmtap cannot reproduce sentence-transformers' result.
    """
    if (path := source.file(MODULE_LIST)) is None:
        return None
    try:
        modules = [(module["type"], module["path"]) for module in json.loads(path.read_bytes())]
        kinds = [
            kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind
            for kind, _ in modules
        ]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UsageError(f"its {MODULE_LIST} is damaged") from None
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"} or modules[0][1]:
        raise UsageError(
            f"its modules are {', '.join(kinds)}; vlmtap follows Transformer, Pooling, Dense and Normalize"
        )
    if not source.has(pooling_file := f"{modules[1][1]}/config.json"):
        raise UsageError(f"it lacks {pooling_file}, which says how to pool; copy the whole checkpoint")
    recipe = _prompts(source, pooling := source.json(pooling_file))
    tap, files = f"final:{_pool(pooling)}", []
    heads: dict[str, str] = {}
    for kind, (_, folder) in zip(kinds[2:], modules[2:], strict=True):
        if kind == "Normalize":
            tap += "+l2"
            continue
        files += [f"{folder}/config.json", f"{folder}/model.safetensors"]
        settings, weights = map(source.file, files[-2:])
        if settings is None or weights is None:
            raise UsageError(f"it lacks {' or '.join(files[-2:])}; save it again with sentence-transformers")
        heads[name := f"embedding_{len(heads) + 1}"] = str(weights)
        tap += f"+head[{name}]"
    return Embedder(replace(recipe, tap=tap), heads, tuple((source, name) for name in files))


def _pool(settings: dict[str, Any]) -> str:
    switched_on = [
        name.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for name, value in settings.items()
        if name.startswith("pooling_mode_") and value
    ]
    if not (modes := settings.get("pooling_mode") or switched_on):
        raise UsageError("the config of its Pooling module names no pooling mode")
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in _POOLS:
        raise UsageError(f"it pools by {mode}; vlmtap follows {', '.join(_POOLS)}")
    return _POOLS[mode]


def _prompts(source: ModelSource, pooling: dict[str, Any]) -> EmbeddingRecipe:
    first, whole = source.json("sentence_bert_config.json"), source.json("config_sentence_transformers.json")
    processing, modalities = first.get("processing_kwargs") or {}, first.get("modality_config") or {}
    unfollowed = [
        name for name, value in first.items() if value not in (None, False, {}, "feature-extraction")
    ]
    unfollowed = [name for name in unfollowed if name not in _FOLLOWED]
    unfollowed += [
        f"processing_kwargs.{name}" for name in processing if name not in ("chat_template", "image")
    ]
    unfollowed += [
        f"modality_config.{name}"
        for name, how in modalities.items()
        if (how.get("method"), how.get("method_output_name")) != ("forward", "last_hidden_state")
    ]
    unfollowed += ["truncate_dim"] * bool(whole.get("truncate_dim"))
    unfollowed += ["auto_map.AutoModel"] * ("AutoModel" in source.json("config.json").get("auto_map", {}))
    prompts, chats = whole.get("prompts") or {}, "message" in modalities
    if any(prompts.values()) and not (
        chats or pooling.get("include_prompt", True) or _pool(pooling) == "last"
    ):
        unfollowed.append("include_prompt")
    if unfollowed:
        raise UsageError(f"it sets {unfollowed[0]}, which vlmtap does not follow")

    def wording(*names: str) -> PromptTemplates:
        """Use the first of these prompts. With no query or document prompt, use `encode`'s default."""
        has_roles = any(map(prompts.get, ("query", *_DOCUMENT_PROMPTS)))
        found = (
            prompts[name]
            for name in (names if has_roles else [whole.get("default_prompt_name")])
            if name in prompts
        )
        return PromptTemplates("{instruction}{text}", instruction=next(found, None) or "")

    return EmbeddingRecipe(
        "",
        wording("query"),
        wording(*_DOCUMENT_PROMPTS),
        chat={"add_generation_prompt": False} | processing.get("chat_template", {}) if chats else None,
        processor_args=processing.get("image", {}),
        most_tokens=first.get("max_seq_length"),
    )
