"""Runs a request's blocking work in a thread, so that a cancelled request cannot leave it behind."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")


async def in_thread(work: Callable[..., _Result], *arguments: Any) -> _Result:
    """Like `asyncio.to_thread`, but a caller that is cancelled waits for the thread to end.

    A thread cannot be stopped, so the locks and places that bound its memory must be held until then.
    """
    working = asyncio.ensure_future(asyncio.to_thread(work, *arguments))
    try:
        return await asyncio.shield(working)
    except asyncio.CancelledError:
        await asyncio.gather(asyncio.shield(working), return_exceptions=True)
        raise
