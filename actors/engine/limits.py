"""Limits on the memory of requests in flight, and on the size and cost of one request."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from vlmtap.actors.engine.cost import prompt_cost
from vlmtap.actors.engine.record_builder import RecordBuilder
from vlmtap.errors import TooLargeError
from vlmtap.taps.edits import Tensors
from vlmtap.types.catalog import BoundEdit
from vlmtap.types.engine_info import EngineInfo, Limits
from vlmtap.types.request import Request

BUDGET_BYTES = 1 << 30
_MOST_EDIT_BYTES = 256 << 20


class ByteBudget:
    """A first-come, first-served semaphore over bytes. A request larger than the capacity runs alone."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.held = 0
        self._queue = asyncio.Lock()
        self._released = asyncio.Event()

    @asynccontextmanager
    async def hold(self, size: int) -> AsyncIterator[None]:
        async with self._queue:
            while self.held and self.held + size > self._capacity:
                self._released.clear()
                await self._released.wait()
            self.held += size
        try:
            yield
        finally:
            self.held -= size
            self._released.set()


def most_tokens(limits: Limits, info: EngineInfo) -> int:
    return min(info.max_tokens, limits.max_tokens or info.max_tokens)


def fitted_to_context(request: Request, prompt_tokens: int, most: int) -> Request:
    """Lower `max_new_tokens` to what fits after the prompt. If nothing fits, the token limit refuses it."""
    new_tokens = min(request.sampling.max_new_tokens, max(most - prompt_tokens, 1))
    return replace(request, sampling=request.sampling.model_copy(update={"max_new_tokens": new_tokens}))


def check_edit_arrays(edits: Sequence[BoundEdit], tensors: Tensors, limits: Limits) -> None:
    """Raise TooLargeError if the edits would make too many copies of their tensors for a shared engine.

    Each choice of columns gets its own copy, and a subspace is widened to the whole point.
    """
    if limits.max_tap_cost is None:
        return
    sizes = {}
    for bound in edits:
        if (name := bound.edit.tensor) is not None:
            columns = None if bound.edit.change == "ablate" else bound.columns
            width = bound.point.width if columns is None else len(columns)
            sizes[name, bound.edit.columns, width] = 4 * len(tensors[name]) * width
    if (size := sum(sizes.values())) > _MOST_EDIT_BYTES:
        raise TooLargeError(
            f"these edits need {size} bytes for their tensors, past the limit of {_MOST_EDIT_BYTES}; "
            "give the tensors fewer rows, or name the same columns in each edit"
        )


def check_limits(builder: RecordBuilder, limits: Limits, info: EngineInfo) -> None:
    """Raise TooLargeError if a request's taps and edits need more bytes or work than the limits allow."""
    if limits.max_feature_bytes is not None:
        if builder.record_bytes > limits.max_feature_bytes:
            raise TooLargeError(
                f"these taps make {builder.record_bytes} bytes, past the limit of "
                f"{limits.max_feature_bytes} on a reply's size; tap fewer rows or layers, or pool them"
            )
        if builder.feature_bytes > (most := max(limits.max_feature_bytes, BUDGET_BYTES)):
            raise TooLargeError(
                f"these taps need {builder.feature_bytes} bytes before they are pooled, past the limit of "
                f"{most}; tap fewer rows or layers, or generate fewer tokens"
            )
    if limits.max_tap_cost is not None:
        tokens = most_tokens(limits, info)
        prompts = builder.cost(info.catalog.op_sizes) / prompt_cost(info.catalog, tokens)
        if prompts > limits.max_tap_cost:
            raise TooLargeError(
                f"these taps and edits are as much work as {prompts:.1f} prompts of {tokens} tokens, past "
                f"the limit of {limits.max_tap_cost:g}; choose fewer rows or layers, allow fewer new tokens, "
                "or split the taps among requests"
            )
