"""A bound, in bytes, on what the requests in flight may hold."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

BUDGET_BYTES = 1 << 30


class ByteBudget:
    """First come, first served. A request larger than the whole budget runs alone."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.held = 0
        self._turn = asyncio.Lock()
        self._released = asyncio.Event()

    @asynccontextmanager
    async def hold(self, size: int) -> AsyncIterator[None]:
        async with self._turn:
            while self.held and self.held + size > self._capacity:
                self._released.clear()
                await self._released.wait()
            self.held += size
        try:
            yield
        finally:
            self.held -= size
            self._released.set()
