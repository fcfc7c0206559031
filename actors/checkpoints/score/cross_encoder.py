"""Reads a score's recipe from the files of a sentence-transformers `CrossEncoder`."""

from dataclasses import replace
from typing import Any

import jinja2
from transformers import AutoProcessor

from vlmtap.actors.checkpoints.checkpoint import Pooler
from vlmtap.actors.checkpoints.embedding.sentence_transformers import (
    FIRST_MODULE,
    MODEL_SETTINGS,
    MODULE_LIST,
    chat_args,
    check_first_module,
    read_modules,
    read_pooling,
)
from vlmtap.actors.checkpoints.score.fixed_head import with_activation, with_token_logits
from vlmtap.actors.checkpoints.source import ModelSource
from vlmtap.errors import UsageError
from vlmtap.taps.heads import read_head
from vlmtap.types.recipe import accepted_args
from vlmtap.types.score import ScoreRecipe

_ACTIVATIONS = ("Identity", "Sigmoid", "Tanh")
_GENERATING_TASKS = ("text-generation", "any-to-any")


def is_cross_encoder(source: ModelSource) -> bool:
    if source.has(MODULE_LIST):
        return source.json(MODEL_SETTINGS).get("model_type") == "CrossEncoder"
    return _older_activation(source) is not None


def read_cross_encoder(source: ModelSource, classifier: Pooler | None, checkpoint: ModelSource) -> Pooler:
    """Return what `CrossEncoder.predict` computes, or raise UsageError if vlmtap cannot reproduce it.

    `classifier` is the checkpoint's own head, if it has one. `checkpoint` is the model after any conversion.
    """
    modules = read_modules(source) or [("Transformer", "")]
    kinds = [kind for kind, _ in modules]
    recipe = _prompts(source, checkpoint)
    if kinds == ["Transformer", "LogitScore"]:
        check_first_module(source, _GENERATING_TASKS, "logits")
        tokens = source.json(f"{modules[1][1]}/config.json")
        if "true_token_id" not in tokens:
            raise UsageError(f"it lacks the token in {modules[1][1]}/config.json; copy the whole checkpoint")
        return with_token_logits(
            Pooler(recipe), tokens["true_token_id"], tokens.get("false_token_id"), _activation(source, 1)
        )
    if kinds == ["Transformer"] and classifier and classifier.recipe:
        check_first_module(source, ("sequence-classification",), "logits")
        own = classifier.recipe
        pooler = replace(classifier, recipe=replace(recipe, tap=own.tap, padding_token=own.padding_token))
    elif kinds[:2] == ["Transformer", "Pooling"] and kinds[-1] == "Dense":
        pooler = read_pooling(source, modules, recipe)
    else:
        raise UsageError(
            f"its modules are {', '.join(kinds)}; vlmtap follows a decoder's classification head, "
            "LogitScore, or Pooling and Dense"
        )
    labels = len(read_head(*list(pooler.heads.items())[-1]).weight)
    return with_activation(pooler, labels, _activation(source, labels))


def _older_activation(source: ModelSource) -> str | None:
    """Return the activation that releases before `modules.json` saved in the model's config."""
    config = source.json("config.json")
    saved = config.get("sentence_transformers") or {}
    return saved.get("activation_fn") or config.get("sbert_ce_default_activation_function")


def _activation(source: ModelSource, labels: int) -> str:
    default = "torch.nn.Sigmoid" if labels == 1 else "torch.nn.Identity"
    path = source.json(MODEL_SETTINGS).get("activation_fn") or _older_activation(source) or default
    name = path.rpartition(".")[2]
    if not path.startswith("torch.") or name not in _ACTIVATIONS:
        raise UsageError(f"its activation is {path}; vlmtap follows {', '.join(_ACTIVATIONS)}")
    return name


def _prompts(source: ModelSource, checkpoint: ModelSource) -> ScoreRecipe:
    first, whole = source.json(FIRST_MODULE), source.json(MODEL_SETTINGS)
    if (chat := chat_args(source)) is not None:
        _check_template(checkpoint, chat, first["modality_config"]["message"].get("format"))
    return ScoreRecipe(
        "",
        reranks=True,
        pair_format="tokenizer" if chat is None else "roles",
        instruction=(whole.get("prompts") or {}).get(whole.get("default_prompt_name")) or "",
        chat=chat,
        processor_args=(first.get("processing_kwargs") or {}).get("image", {}),
        most_tokens=first.get("max_seq_length"),
    )


def _check_template(checkpoint: ModelSource, chat: dict[str, Any], message_format: str | None) -> None:
    """Refuse a chat template that would leave the query or the document out of the prompt."""
    processor = AutoProcessor.from_pretrained(
        checkpoint.name, revision=checkpoint.commit, trust_remote_code=False
    )
    takes_parts = hasattr(processor, "tokenizer")
    if takes_parts and message_format == "flat":
        raise UsageError("it sets the message format flat, which vlmtap does not follow for a vision model")
    texts = {"query": "first-sample-text", "document": "second-sample-text"}
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if takes_parts else text}
        for role, text in texts.items()
    ]
    arguments = accepted_args(chat, processor.chat_template)
    try:
        prompt = processor.apply_chat_template(messages, tokenize=False, **arguments)
    except (jinja2.TemplateError, ValueError, TypeError) as error:
        raise UsageError(f"its chat template refuses a query and a document ({error})") from error
    if missing := [role for role, text in texts.items() if text not in prompt]:
        raise UsageError(f"its chat template leaves out the {missing[0]}")
