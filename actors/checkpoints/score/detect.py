"""Detects a checkpoint that scores, by its files or its name, and returns its authors' recipe."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from vlmtap.actors.checkpoints.checkpoint import Pooler
from vlmtap.actors.checkpoints.convert.own_head import RETRIEVER_HEADS, HeadLayer
from vlmtap.actors.checkpoints.convert.unwrapped import CLASSIFIER_SUFFIX
from vlmtap.actors.checkpoints.score.cross_encoder import is_cross_encoder, read_cross_encoder
from vlmtap.actors.checkpoints.score.fixed_head import with_activation, with_token_logits
from vlmtap.actors.checkpoints.source import ModelSource
from vlmtap.errors import UsageError
from vlmtap.taps.heads import read_head
from vlmtap.types.recipe import SCORE, ResizeRule
from vlmtap.types.score import ScoreRecipe

_QWEN_RERANKER = re.compile(r"qwen3-(vl-)?reranker")
_QWEN_RELEASE = re.compile(rf"{_QWEN_RERANKER.pattern}-[0-9.]+b(-seq-cls)?")
_QWEN_JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)


def find_scorer(
    sources: list[ModelSource], config: dict[str, Any], checkpoint: ModelSource, layers: tuple[HeadLayer, ...]
) -> Pooler | None:
    """Return the checkpoint's own score, or the reason why it cannot be made. None if it defines none.

    `sources` are any adapter and then the model. `checkpoint` is the model after any conversion, which has
    saved `layers` as its head.
    """
    if layers in RETRIEVER_HEADS.values():
        return None
    try:
        return _scorer(sources, config, checkpoint, layers)
    except UsageError as error:
        return Pooler(refusal=str(error), refused_point=SCORE)


def _scorer(
    sources: list[ModelSource], config: dict[str, Any], checkpoint: ModelSource, layers: tuple[HeadLayer, ...]
) -> Pooler | None:
    architecture = (config.get("architectures") or [""])[0]
    if architecture.endswith((CLASSIFIER_SUFFIX, "RewardModel", "ForRanking")) and not layers:
        raise UsageError(f"vlmtap reads no head of a {architecture} that is quantised or has its own code")
    classifier = _classifier(architecture, checkpoint, layers) if layers else None
    names = [Path(source.name).name.lower() for source in sources]
    # Qwen's releases also load in sentence-transformers, but their authors' code defines their score.
    if not _QWEN_RELEASE.fullmatch(names[0]) and (saved := next(filter(is_cross_encoder, sources), None)):
        return read_cross_encoder(saved, classifier, checkpoint)
    # An adapter keeps its base's prompt, unless it was trained with another head.
    is_named = any(map(_QWEN_RERANKER.search, names[:1] if classifier else names))
    if is_named and config.get("model_type") in ("qwen3", "qwen3_vl"):
        return _qwen_reranker(config["model_type"], classifier, checkpoint)
    return classifier


def _classifier(architecture: str, checkpoint: ModelSource, layers: tuple[HeadLayer, ...]) -> Pooler:
    """The head's logits at the last token that is not padding or, for a process reward, at every token."""
    heads = {layer.name: str(Path(checkpoint.name, layer.file)) for layer in layers}
    chain = "".join(f"+head[{name}]" for name in heads)
    if architecture == "Qwen2ForProcessRewardModel":
        return Pooler(ScoreRecipe(f"final:prompt{chain}"), heads)
    config = checkpoint.json("config.json")
    padding = (config.get("text_config") or config).get("pad_token_id")
    return Pooler(ScoreRecipe(f"final:last{chain}", padding_token=padding), heads)


def _qwen_reranker(model_type: str, classifier: Pooler | None, checkpoint: ModelSource) -> Pooler:
    """The probability of "yes" against "no". A copy that was made a classifier has that in its head."""
    recipe = _qwen3_vl_prompts() if model_type == "qwen3_vl" else _qwen3_prompts()
    if classifier and classifier.recipe:
        if len(read_head(*next(iter(classifier.heads.items()))).weight) != 1:
            raise UsageError("it is named as a Qwen3 reranker, but its head has several labels")
        pooler = replace(classifier, recipe=replace(recipe, tap=classifier.recipe.tap))
        return with_activation(pooler, 1, "Sigmoid")
    tokenizer = AutoTokenizer.from_pretrained(
        checkpoint.name, revision=checkpoint.commit, trust_remote_code=False
    )
    vocabulary = tokenizer.get_vocab()
    if not {"yes", "no"} <= vocabulary.keys():
        raise UsageError('its tokenizer lacks the token "yes" or "no"')
    return with_token_logits(Pooler(recipe), vocabulary["yes"], vocabulary["no"], "Sigmoid")


def _qwen3_prompts() -> ScoreRecipe:
    return ScoreRecipe(
        "",
        reranks=True,
        pair_format="template",
        template=(
            f"<|im_start|>system\n{_QWEN_JUDGE}<|im_end|>\n<|im_start|>user\n"
            "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
            "<|im_start|>assistant\n<think>\n\n</think>\n\n"
        ),
        instruction="Given a web search query, retrieve relevant passages that answer the query",
        most_tokens=8192,
    )


def _qwen3_vl_prompts() -> ScoreRecipe:
    resizing = ResizeRule(32, 4, 1800)
    return ScoreRecipe(
        "",
        reranks=True,
        pair_format="template",
        template="<Instruct>: {instruction}<Query>:{query}\n<Document>:{document}",
        system=_QWEN_JUDGE,
        instruction="Given a search query, retrieve relevant candidates that answer the query.",
        empty_text="NULL",
        chat={"add_generation_prompt": True},
        processor_args=resizing.processor_args,
        most_tokens=10240,
        resizing=resizing,
        video_sampling="one frame a second, and at most 64",
    )
