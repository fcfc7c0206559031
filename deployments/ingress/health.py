"""Tracks the engines' health in the ingress, so that no request waits to learn it."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from vlmtap.deployments.status import POLL_EVERY_S, AppStatus, StatusMonitor
from vlmtap.errors import UnavailableError

_RESTART_PATIENCE_S = 30
"""How long requests wait for a restart. It is longer than Serve gives a replica to finish its work."""
_SIGHTING_LIFETIME_S = 30
_FRESH_LOOK_S = 2

_log = logging.getLogger(__name__)


class EngineHealth:
    """Polls Serve's controller for the engines' state, since a call to a busy engine would queue."""

    def __init__(self, app: str) -> None:
        self._last = AppStatus(0, False)
        self._looked_at = self._running_at = time.monotonic()
        self._looked = asyncio.Event()
        self._following = asyncio.create_task(self._follow(StatusMonitor(app)))

    async def is_ready(self) -> bool:
        if not self._last.running:
            await self._look_again()
        return bool(self._last.running) and time.monotonic() - self._looked_at < _SIGHTING_LIFETIME_S

    def check_worth_waiting(self) -> None:
        """Raise if a request that has no answer yet should not wait for one."""
        if self._last.running:
            return
        if self._last.failure:
            raise UnavailableError(str(self._last.failure))
        if self._looked_at - self._running_at > _RESTART_PATIENCE_S:
            raise UnavailableError("no engine is running yet; try again")

    async def _look_again(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._looked.wait(), _FRESH_LOOK_S)

    async def _follow(self, monitor: StatusMonitor) -> None:
        thread = ThreadPoolExecutor(1, "health")  # The loop's own threads may all be parsing requests.
        while True:
            try:
                self._last = await asyncio.get_running_loop().run_in_executor(thread, monitor.poll)
            except Exception:
                _log.exception("Serve's controller gave no status")
            else:
                self._looked_at = time.monotonic()
                if self._last.running:
                    self._running_at = self._looked_at
                self._looked.set()
                self._looked.clear()
            await asyncio.sleep(POLL_EVERY_S)
