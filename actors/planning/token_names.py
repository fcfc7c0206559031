"""Resolves the token strings in `+cols["..."]` to token ids."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vlmtap.errors import BadRequestError
from vlmtap.taps.parser import Op
from vlmtap.types.catalog import BoundTap


def names_tokens(taps: Sequence[BoundTap]) -> bool:
    """Whether any of the taps names a column by a token string."""
    return any(op.name == "cols" and str in map(type, op.args) for tap in taps for op in tap.ops)


def with_token_ids(taps: Sequence[BoundTap], tokenizer: Any, vocabulary: int) -> tuple[BoundTap, ...]:
    """Return the taps with each token string replaced by its id."""

    def numbered(op: Op, tap: BoundTap) -> Op:
        if op.name != "cols":
            return op
        try:
            columns = (
                _token_id(tokenizer, one, vocabulary) if isinstance(one, str) else one for one in op.args
            )
            return replace(op, args=tuple(columns))
        except BadRequestError as error:
            raise BadRequestError(f"tap '{tap.tap}': {error}") from None

    return tuple(replace(tap, ops=tuple(numbered(op, tap) for op in tap.ops)) for tap in taps)


def _token_id(tokenizer: Any, text: str, vocabulary: int) -> int:
    """Return the token that appends exactly `text` to a longer text.

    Encoding `text` alone is not enough, because SentencePiece adds a space before the first word.
    """

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    def decode(tokens: list[int]) -> str:
        return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    anchor = encode("a")
    for token in (*encode(text)[-1:], *encode("\n" + text)[-1:]):
        if decode([*anchor, token]) == decode(anchor) + text:
            if token >= vocabulary:
                raise BadRequestError(f"the tokenizer has {text!r}, but the model's output head does not")
            return token
    pieces = ", ".join(repr(decode([token])) for token in encode(text)[:8]) or "nothing"
    raise BadRequestError(
        f"{text!r} is not one token, but {pieces}; name one token, or score it with logprob:answer"
    )
