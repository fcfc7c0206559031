"""Lets the requests that are prepared one by one enter vLLM in groups."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

_GROUP_SIZE = 16
_LONGEST_WAIT_S = 0.05


class SubmissionGroups:
    """Holds a prepared request back for a moment, but only while others are on their way.

    Code that runs for many requests in a row finds the processor's caches warm, and vLLM gets fuller steps.
    """

    def __init__(self) -> None:
        self._on_their_way = self._waiting = 0
        self._released = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    @contextmanager
    def expecting(self) -> Iterator[None]:
        """Count a request as being on its way."""
        self._on_their_way += 1
        try:
            yield
        finally:
            self._on_their_way -= 1

    async def join(self) -> None:
        """Return when the caller's group is to be submitted."""
        self._waiting += 1
        if self._on_their_way and self._waiting < _GROUP_SIZE:
            self._timer = self._timer or asyncio.get_running_loop().call_later(_LONGEST_WAIT_S, self._release)
            await self._released.wait()
        else:
            self._release()
            await asyncio.sleep(0)  # The earlier members go first.

    def _release(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._released.set()
        self._released, self._waiting, self._timer = asyncio.Event(), 0, None
