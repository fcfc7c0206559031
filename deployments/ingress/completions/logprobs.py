"""The log-probabilities of a prompt's and an answer's tokens, in the forms of OpenAI's two routes."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from vlmtap.types.record import Record
from vlmtap.types.streaming import Delta

PROMPT_COLUMNS = _CHOSEN, _LIKELIEST = ("echo_logprob", "echo_top_logprobs")

_LEAST = -9999.0
"""Stands for minus infinity, which JSON lacks, as it does in OpenAI's replies."""

Detokenize = Callable[[list[int]], Awaitable[list[str]]]


def prompt_taps(alternatives: int) -> tuple[str, ...]:
    """The taps that score an echoed prompt. vLLM's sampler scores the answer."""
    likeliest = f"{_LIKELIEST}=final:prompt/before+logits+logsoftmax+top{alternatives}"
    return (f"{_CHOSEN}=logprob:prompt", *[likeliest] * bool(alternatives))


def with_prompt(answer: Delta, record: Record) -> Delta:
    """Puts the prompt's tokens and their scores before the answer's. The first token has no score."""
    steps: list[dict[int, float]] = [{} for _ in record.prompt_token_ids]
    if (likeliest := record.features.get(_LIKELIEST)) is not None and len(likeliest):
        rows = record.positions[_LIKELIEST].tolist(), record.indices[_LIKELIEST].tolist(), likeliest.tolist()
        for position, tokens, values in zip(*rows, strict=True):
            steps[position + 1] = dict(zip(tokens, values, strict=True))
    chosen = record.features[_CHOSEN]
    assert chosen is not None
    for position, (value,) in zip(record.positions[_CHOSEN].tolist(), chosen.tolist(), strict=True):
        # Harnesses tell a greedy token by its equality with the best score, so a token has only one score.
        steps[position].setdefault(record.prompt_token_ids[position], value)
    return Delta(record.prompt_token_ids + answer.token_ids, answer.text, steps + answer.logprobs)


@dataclass(frozen=True)
class ScoredTokens:
    """A run of tokens, with the scores at each position and the UTF-8 of every token that they name."""

    token_ids: list[int]
    steps: list[dict[int, float]]
    utf8: dict[int, bytes]

    @classmethod
    async def of(cls, delta: Delta, detokenize: Detokenize) -> "ScoredTokens":
        named = list(set(delta.token_ids).union(*delta.logprobs))
        texts = await detokenize(named)
        utf8 = {
            token: text.encode(errors="surrogateescape") for token, text in zip(named, texts, strict=True)
        }
        return cls(delta.token_ids, delta.logprobs, utf8)

    def for_chat(self, alternatives: int) -> dict[str, Any]:
        def entry(token: int, value: float) -> dict[str, Any]:
            return {"token": self._text(token), "logprob": value, "bytes": list(self.utf8[token])}

        content = [
            entry(token, max(step[token], _LEAST))
            | {"top_logprobs": [entry(*one) for one in _ranked(step)[:alternatives]]}
            for token, step in zip(self.token_ids, self.steps, strict=True)
        ]
        return {"content": content}

    def for_completion(self, offset: int) -> dict[str, Any]:
        """`offset` is the length of the tokens that earlier chunks held."""
        texts = [self._text(token) for token in self.token_ids]
        chosen, likeliest = [], []
        for token, step in zip(self.token_ids, self.steps, strict=True):
            by_text: dict[str, float] = {}
            for other, value in _ranked(step):
                by_text.setdefault(self._text(other), value)  # Two tokens can have one text.
            chosen.append(max(step[token], _LEAST) if step else None)
            likeliest.append(by_text or None)
        offsets = list(accumulate(map(len, texts), initial=offset))[:-1]
        return {"tokens": texts, "token_logprobs": chosen, "top_logprobs": likeliest, "text_offset": offsets}

    def _text(self, token: int) -> str:
        """A token that is only a part of a character is spelled as OpenAI spells it."""
        try:
            return self.utf8[token].decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.utf8[token])


def _ranked(step: dict[int, float]) -> list[tuple[int, float]]:
    return sorted(((token, max(value, _LEAST)) for token, value in step.items()), key=lambda one: -one[1])
