"""The thread and event loop that an engine runs on, outside Ray Serve."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from vlmtap.errors import UnavailableError

_Result = TypeVar("_Result")
_CLOSED = "this engine is closed; load another"


class LoopThread:
    """Runs coroutines for any thread, even for one that has an event loop of its own.

    When it is stopped, it calls `shut_down` on the loop, and then cancels whatever is still running.
    """

    def __init__(self, shut_down: Callable[[], None]) -> None:
        self._loop, self._stopped = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run_loop, args=(shut_down,), name="vlmtap", daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, _Result]) -> "Future[_Result]":
        if self._stopped.is_set():
            work.close()
            raise UnavailableError(_CLOSED)
        return asyncio.run_coroutine_threadsafe(self._unless_closed(work), self._loop)

    def run(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        future = self.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()  # After an interrupt, the engine drops the request.

    def stop(self) -> None:
        """Asks the loop to end. This does not wait, so any thread may call it."""
        with suppress(RuntimeError):  # The loop has closed already.
            self._loop.call_soon_threadsafe(self._stopped.set)

    def close(self) -> None:
        self.stop()
        self._thread.join()

    def _run_loop(self, shut_down: Callable[[], None]) -> None:
        try:
            self._loop.run_until_complete(self._until_stopped(shut_down))
        finally:
            self._loop.close()

    async def _until_stopped(self, shut_down: Callable[[], None]) -> None:
        await self._stopped.wait()
        shut_down()
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _unless_closed(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        try:
            return await work
        except asyncio.CancelledError:
            if self._stopped.is_set():
                raise UnavailableError(_CLOSED) from None
            raise
