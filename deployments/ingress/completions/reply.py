"""Writes the answers of one call as OpenAI's reply, whole or in chunks."""

import secrets
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import msgspec

from vlmtap.deployments.ingress.completions.logprobs import Detokenize, ScoredTokens, with_prompt
from vlmtap.deployments.ingress.completions.schema import ChatBody, CompletionBody, GenerationBody
from vlmtap.deployments.threads import in_thread
from vlmtap.types import wire
from vlmtap.types.record import Record
from vlmtap.types.streaming import Delta


class ReplyWriter:
    """Choice `index` answers prompt `index // n`. `own_columns` are taps that the service itself added."""

    def __init__(
        self, body: GenerationBody, model: str, detokenize: Detokenize, own_columns: Collection[str]
    ) -> None:
        self._body, self._detokenize, self._own_columns = body, detokenize, own_columns
        self._is_chat = isinstance(body, ChatBody)
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(16)}",
            "object": chat_kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._prompt_tokens = self._new_tokens = 0
        self._begun: set[int] = set()
        self._offsets: Counter[int] = Counter()
        self._chat_prompt: dict[str, list[int]] = {}

    async def choice(self, index: int, delta: Delta) -> dict[str, Any]:
        """Returns a delta as an entry of `choices`. Without streaming, that is the whole answer."""
        body, record = self._body, delta.record
        text = await self._prompt_text(index, record) + delta.text if record and body.echoes else delta.text
        choice: dict[str, Any] = {"index": index, "finish_reason": delta.finish_reason, "logprobs": None}
        if self._is_chat:
            role = {} if index in self._begun else {"role": "assistant"}
            choice["delta" if body.stream else "message"] = role | {"content": text}
            self._begun.add(index)
        else:
            choice["text"] = text
        if body.alternatives is not None:
            choice["logprobs"] = await self._logprobs(index, delta, body.alternatives)
        if body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        if record is None:
            return choice
        self._prompt_tokens += len(record.prompt_token_ids) if index % body.n == 0 else 0
        self._new_tokens += len(record.output_token_ids)
        if body.return_token_ids:
            (self._chat_prompt if self._is_chat else choice)["prompt_token_ids"] = record.prompt_token_ids
        if body.taps:
            choice["record"] = msgspec.Raw(await in_thread(wire.record_to_json, self._as_asked(record)))
        return choice

    def encode(self, choices: list[dict[str, Any]], **more: Any) -> bytes:
        return msgspec.json.encode(self._head | {"choices": choices} | self._chat_prompt | more)

    @property
    def usage(self) -> dict[str, int]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._new_tokens,
            "total_tokens": self._prompt_tokens + self._new_tokens,
        }

    async def _prompt_text(self, index: int, record: Record) -> str:
        assert isinstance(self._body, CompletionBody)
        if isinstance(given := self._body.prompt[index // self._body.n], str):
            return given
        joined = "".join(await self._detokenize(record.prompt_token_ids))
        return joined.encode(errors="surrogateescape").decode(errors="replace")

    async def _logprobs(self, index: int, delta: Delta, alternatives: int) -> dict[str, Any]:
        if delta.record and self._body.echoes:
            delta = await in_thread(with_prompt, delta, delta.record)
        scored = await ScoredTokens.of(delta, self._detokenize)
        if self._is_chat:
            return await in_thread(scored.for_chat, alternatives)
        logprobs = await in_thread(scored.for_completion, self._offsets[index])
        self._offsets[index] += sum(map(len, logprobs["tokens"]))
        return logprobs

    def _as_asked(self, record: Record) -> Record:
        parts: dict[str, Any] = {
            part: {name: one for name, one in getattr(record, part).items() if name not in self._own_columns}
            for part in ("columns", "features", "positions", "patches", "indices")
        }
        return replace(record, **parts)
