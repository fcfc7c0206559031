"""Lets the requests that are prepared one by one enter vLLM in groups."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

_GROUP_SIZE = 16
_GROUP_BYTES = 32 << 20
"""Larger requests gain nothing by waiting, and hold memory that those on their way may need."""
_LONGEST_WAIT_S = 0.05


class SubmissionGroups:
    """Holds a prepared request back for a moment, but only while others are on their way.

    Code that runs for many requests in a row finds the CPU's caches warm, and vLLM gets fuller steps.
    """

    def __init__(self) -> None:
        self._on_their_way = self._waiting = self._bytes = 0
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

    async def join(self, size: int) -> None:
        """Return when the group of a request that holds `size` bytes is to be submitted."""
        self._waiting, self._bytes = self._waiting + 1, self._bytes + size
        if self._on_their_way and self._waiting < _GROUP_SIZE and self._bytes < _GROUP_BYTES:
            self._timer = self._timer or asyncio.get_running_loop().call_later(_LONGEST_WAIT_S, self._release)
            await self._released.wait()
        else:
            self._release()
            await asyncio.sleep(0)  # The earlier members go first.

    def _release(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._released.set()
        self._released, self._timer = asyncio.Event(), None
        self._waiting = self._bytes = 0
