"""Applies a checkpoint's chat template. `processor` is its processor, or a text model's tokenizer."""

from collections.abc import Sequence
from typing import Any

import jinja2

from vlmtap.errors import BadRequestError
from vlmtap.types.request import Message


def tokenizer_of(processor: Any) -> Any:
    return getattr(processor, "tokenizer", processor)


def render_chat(processor: Any, turns: Sequence[Message], media_type: str = "image", **options: Any) -> str:
    """Returns the prompt's text, with one placeholder for each image. `options` go to transformers."""
    if not processor.chat_template:
        raise BadRequestError("this model has no chat template; send a raw prompt")
    text_only = processor is tokenizer_of(processor)
    messages = [{"role": turn.role, "content": _content(turn, media_type, text_only)} for turn in turns]
    try:
        return processor.apply_chat_template(messages, tokenize=False, **options)
    except (jinja2.TemplateError, ValueError) as error:
        raise BadRequestError(f"the model's chat template refuses these messages: {error}") from error


def needs_special_tokens(processor: Any, text: str) -> bool:
    """Whether the tokenizer must add its start token to a rendered chat, as it does in transformers."""
    tokenizer = tokenizer_of(processor)
    has_start = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    # A plain tokenizer's chat template is the whole prompt; a processor's may leave the start token out.
    return processor is not tokenizer and not has_start


def _content(turn: Message, media_type: str, text_only: bool) -> object:
    if text_only:
        return "".join(part for part in turn.content if isinstance(part, str))
    return [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": media_type}
        for part in turn.content
    ]
