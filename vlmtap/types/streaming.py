"""Passes an answer's tokens from the engine to a caller while they are generated."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine
from dataclasses import dataclass, replace
from typing import Any

from vlmtap.types.generation import GenerationConfig
from vlmtap.types.record import Record


@dataclass(frozen=True)
class AnswerOptions:
    """What OpenAI's routes can ask of generation, beyond a request's sampling settings."""

    incremental: bool = False
    """Deliver tokens as they are sampled. Otherwise one delta holds the whole answer."""
    top_logprobs: int | None = None
    """Report the log-probability of each sampled token, and of this many of the likeliest tokens."""
    fit_to_context: bool = False
    """Lower `max_new_tokens` to what fits after the prompt, instead of refusing the request."""
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None

    def override(self, config: GenerationConfig) -> GenerationConfig:
        """Returns the checkpoint's settings, with those that the caller chose in their place."""
        chosen = {name: getattr(self, name) for name in ("top_k", "top_p", "repetition_penalty")}
        return replace(config, **{name: value for name, value in chosen.items() if value is not None})


@dataclass(frozen=True)
class Delta:
    """The next part of an answer. Its text may lag behind its tokens, while it could begin a stop text."""

    token_ids: list[int]
    text: str
    logprobs: list[dict[int, float]]
    """If they were asked for, a mapping from token id to log-probability for each of `token_ids`."""
    finish_reason: str | None = None
    """`stop` or `length` in the last delta."""
    record: Record | None = None
    """The request's record, in the last delta."""


class AnswerStream:
    """One request's answer. The engine calls `put`, and the caller iterates over `deltas`."""

    def __init__(self, options: AnswerOptions) -> None:
        self.options = options
        self.started = False
        """The caller has been given tokens, so the request cannot be run again."""
        self._queue: asyncio.Queue[Delta | None] = asyncio.Queue()
        self._last: Delta | None = None

    def put(self, delta: Delta) -> None:
        if delta.finish_reason is not None:
            self._last = delta  # It is held back until the record has passed its checks.
        else:
            self.started = True
            self._queue.put_nowait(delta)

    async def deltas(self, run: Coroutine[Any, Any, Record]) -> AsyncGenerator[Delta]:
        """Runs the request and yields its answer. Closing the generator cancels the request."""
        running = asyncio.create_task(run)
        running.add_done_callback(lambda _: self._queue.put_nowait(None))
        try:
            while (delta := await self._queue.get()) is not None:
                yield delta
            record = running.result()
            assert self._last is not None
            yield replace(self._last, record=record)
        finally:
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)
