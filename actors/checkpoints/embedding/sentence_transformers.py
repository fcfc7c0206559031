"""Reads an embedding recipe from sentence-transformers' `modules.json` and the files that it lists."""

import json
import re
from dataclasses import replace
from typing import Any

from vlmtap.actors.checkpoints.checkpoint import Pooler
from vlmtap.actors.checkpoints.source import ModelSource
from vlmtap.errors import UsageError
from vlmtap.types.embedding import EmbeddingRecipe, PromptTemplates
from vlmtap.types.recipe import Recipe

MODULE_LIST = "modules.json"
FIRST_MODULE = "sentence_bert_config.json"
MODEL_SETTINGS = "config_sentence_transformers.json"

_POOLS = {"lasttoken": "last", "mean": "prompt+mean", "max": "prompt+max", "cls": "..1/last"}
_TEMPLATE_NAME = re.compile(r"[\w-]+")
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")
# Any other setting of the first module could change its tokens or its output.
_FOLLOWED = {"max_seq_length", "modality_config", "processing_kwargs", "module_output_name", "unpad_inputs"}


def read_sentence_transformers(source: ModelSource) -> Pooler | None:
    """Return the embedding that `modules.json` defines, or None if there is no such file.

    Raise UsageError if vlmtap cannot reproduce sentence-transformers' result.
    """
    if (modules := read_modules(source)) is None:
        return None
    return read_pooling(source, modules, _prompts(source))


def read_modules(source: ModelSource) -> list[tuple[str, str]] | None:
    """Return the class and the folder of each module, or None if there is no `modules.json`."""
    if (path := source.file(MODULE_LIST)) is None:
        return None
    try:
        modules = [(module["type"], module["path"]) for module in json.loads(path.read_bytes())]
        return [
            (kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, folder)
            for kind, folder in modules
        ]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UsageError(f"its {MODULE_LIST} is damaged") from None


def read_pooling(source: ModelSource, modules: list[tuple[str, str]], recipe: Recipe) -> Pooler:
    """Give `recipe` the tap that these modules compute from the model's last hidden states."""
    kinds = [kind for kind, _ in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"} or modules[0][1]:
        raise UsageError(
            f"its modules are {', '.join(kinds)}; vlmtap follows Transformer, Pooling, Dense and Normalize"
        )
    if not source.has(pooling_file := f"{modules[1][1]}/config.json"):
        raise UsageError(f"it lacks {pooling_file}, which says how to pool; copy the whole checkpoint")
    check_first_module(source, ("feature-extraction",), "last_hidden_state")
    pooling, prompts = source.json(pooling_file), source.json(MODEL_SETTINGS).get("prompts") or {}
    pools_prompt = recipe.chat is not None or pooling.get("include_prompt", True) or _pool(pooling) == "last"
    if any(prompts.values()) and not pools_prompt:
        raise UsageError("it sets include_prompt, which vlmtap does not follow")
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
        heads[name := f"{recipe.point}_{len(heads) + 1}"] = str(weights)
        tap += f"+head[{name}]"
    return Pooler(replace(recipe, tap=tap), heads, tuple((source, name) for name in files))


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


def check_first_module(source: ModelSource, tasks: tuple[str, ...], output: str) -> None:
    """Refuse a setting that changes the model's tokens, or reads another output than `output` of `tasks`."""
    first, whole = source.json(FIRST_MODULE), source.json(MODEL_SETTINGS)
    processing, modalities = first.get("processing_kwargs") or {}, first.get("modality_config") or {}
    unfollowed = [name for name, value in first.items() if value not in (None, False, {}, *tasks)]
    unfollowed = [name for name in unfollowed if name not in _FOLLOWED]
    unfollowed += [
        f"processing_kwargs.{name}" for name in processing if name not in ("chat_template", "image")
    ]
    unfollowed += [
        f"modality_config.{name}"
        for name, how in modalities.items()
        if (how.get("method"), how.get("method_output_name")) != ("forward", output)
    ]
    unfollowed += ["truncate_dim"] * bool(whole.get("truncate_dim"))
    unfollowed += ["auto_map.AutoModel"] * ("AutoModel" in source.json("config.json").get("auto_map", {}))
    if unfollowed:
        raise UsageError(f"it sets {unfollowed[0]}, which vlmtap does not follow")


def chat_args(source: ModelSource) -> dict[str, Any] | None:
    """Return the arguments of the chat template, or None if the model's input is plain text."""
    first = source.json(FIRST_MODULE)
    if "message" not in (first.get("modality_config") or {}):
        return None
    args = {"add_generation_prompt": False} | (first.get("processing_kwargs") or {}).get("chat_template", {})
    # It may name one of several templates, and a conversion copies only the default one.
    name = args.get("chat_template")
    if isinstance(name, str) and _TEMPLATE_NAME.fullmatch(name):
        if name == "default":
            del args["chat_template"]
        elif path := source.file(f"additional_chat_templates/{name}.jinja"):
            args["chat_template"] = path.read_text(encoding="utf-8")
        else:
            raise UsageError(f"it lacks additional_chat_templates/{name}.jinja; copy the whole checkpoint")
    return args


def _prompts(source: ModelSource) -> EmbeddingRecipe:
    first, whole = source.json(FIRST_MODULE), source.json(MODEL_SETTINGS)
    prompts = whole.get("prompts") or {}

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
        chat=chat_args(source),
        processor_args=(first.get("processing_kwargs") or {}).get("image", {}),
        most_tokens=first.get("max_seq_length"),
    )
