"""An engine on an event loop of its own, so that any thread can use it, whatever loop that runs."""

import asyncio
import atexit
import multiprocessing
import os
import signal
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from multiprocessing import resource_tracker
from typing import Any, Self, TypeVar

from vlmtap.actors.engine import Engine
from vlmtap.actors.planning.plan import EnginePlan
from vlmtap.actors.vllm.launch import CORE_PROCESS
from vlmtap.errors import UnavailableError
from vlmtap.patching import environment
from vlmtap.types.record import Record
from vlmtap.types.request import Request

_Result = TypeVar("_Result")
_CLOSED = "this engine is closed; load another"
_one_start_at_a_time = threading.Lock()  # A start sets the environment for its processes.


class EngineThread:
    def __init__(self, plan: EnginePlan, verbose: bool = True) -> None:
        self._loop, self._stopped = asyncio.new_event_loop(), asyncio.Event()
        started: Future[Engine] = Future()
        self._thread = threading.Thread(target=self._run, args=(plan, started), name="vlmtap", daemon=True)
        level = os.environ.get("VLLM_LOGGING_LEVEL", "INFO" if verbose else "ERROR")
        resource_tracker.ensure_running()  # Started later, it would unblock SIGINT.
        with _one_start_at_a_time, environment({"VLLM_LOGGING_LEVEL": level}):
            others = set(multiprocessing.active_children())
            self._thread.start()
            try:
                self.engine = started.result()
            except BaseException:
                while wait([started], 0.1).not_done:  # Interrupted: a start ends when its core does.
                    for child in set(multiprocessing.active_children()) - others:
                        if child.name.startswith(CORE_PROCESS):
                            child.terminate()
                self.close()
                raise
        atexit.register(self.close)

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

    def extract(self, request: Request) -> Record:
        return self.run(self.engine.extract(request))

    def stop(self) -> None:
        """Safe in any thread, since it does not wait."""
        with suppress(RuntimeError):  # The loop has closed already.
            self._loop.call_soon_threadsafe(self._stopped.set)

    def close(self) -> None:
        self.stop()
        self._thread.join()
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, plan: EnginePlan, started: "Future[Engine]") -> None:
        # The engine's processes inherit this, and so outlive Ctrl-C or a notebook's interrupt.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            self._loop.run_until_complete(self._live(plan, started))
        finally:
            self._loop.close()

    async def _live(self, plan: EnginePlan, started: "Future[Engine]") -> None:
        try:
            engine = await Engine.start(plan)
        except BaseException as error:
            started.set_exception(error)
        else:
            started.set_result(engine)
            await self._stopped.wait()
            engine.shutdown()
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
