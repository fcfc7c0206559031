"""Starts an engine in a background thread of this process, in a way that Ctrl-C can interrupt."""

import atexit
import os
import signal
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Self

from vlmtap.actors.engine import Engine
from vlmtap.actors.planning.plan import EnginePlan
from vlmtap.actors.preloaded import PreloadedProcess, one_start_at_a_time
from vlmtap.local.loop import LoopThread
from vlmtap.patching import environment
from vlmtap.types.record import Record
from vlmtap.types.request import Request


class EngineThread(LoopThread):
    def __init__(
        self,
        plan: EnginePlan,
        verbose: bool = True,
        preloaded: PreloadedProcess | None = None,
        report: Callable[[str], None] | None = None,
    ) -> None:
        """`preloaded` and `report` are those of `Engine.start`."""
        self._started: Future[Engine] = Future()
        level = os.environ.get("VLLM_LOGGING_LEVEL", "INFO" if verbose else "ERROR")
        with one_start_at_a_time, environment({"VLLM_LOGGING_LEVEL": level}):
            preloaded = preloaded or PreloadedProcess()
            super().__init__(self._shut_down)
            self.submit(self._start(plan, preloaded, report))
            try:
                self.engine = self._started.result()
            except BaseException:
                # After an interrupt, the start goes on until vLLM's engine core process ends.
                while wait([self._started], 0.1).not_done:
                    preloaded.kill()
                self.close()
                raise
        atexit.register(self.close)

    def extract(self, request: Request) -> Record:
        return self.run(self.engine.extract(request))

    def close(self) -> None:
        super().close()
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _start(
        self, plan: EnginePlan, preloaded: PreloadedProcess, report: Callable[[str], None] | None
    ) -> None:
        # Any further process of the engine inherits this, and so outlives Ctrl-C or a notebook's interrupt.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            self._started.set_result(await Engine.start(plan, preloaded=preloaded, report=report))
        except BaseException as error:
            self._started.set_exception(error)

    def _shut_down(self) -> None:
        if self._started.exception() is None:
            self._started.result().shutdown()
