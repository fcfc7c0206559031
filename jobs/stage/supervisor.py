"""Runs the engine of a `transform` actor, restarts it if it dies, and finds the row that kills it."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Protocol

from vlmtap.corpus.schema import unicode_text
from vlmtap.deployments.batch import EngineCrashError
from vlmtap.deployments.shard_writing import AdmittingEngine
from vlmtap.errors import RequestError, UnavailableError, VlmtapError
from vlmtap.jobs.crashes import bisect_crashes
from vlmtap.local.loop import LoopThread
from vlmtap.types.record import Failure, Record
from vlmtap.types.request import Request

_MOST_RESTARTS = 16
"""The most restarts with no row finished between them. Bisecting a batch takes about ten."""

Results = dict[int, Record | Failure]


class StartedEngine(AdmittingEngine, Protocol):
    def shutdown(self) -> None: ...


StartEngine = Callable[[], Coroutine[Any, Any, StartedEngine]]


class Supervisor:
    def __init__(self, start: StartEngine) -> None:
        self._start = start
        self._engine: StartedEngine | None = None
        self._restarts = 0
        self._start_lock = asyncio.Lock()
        self._running: set[asyncio.Task[str | None]] = set()
        self._thread = LoopThread(self._shut_down)
        try:
            self._thread.run(self._healthy_engine())
        except BaseException:
            self.close()
            raise

    def run(self, requests: Mapping[int, Request]) -> Results:
        """Returns a result under each request's key. The keys are numbers, because ids may repeat."""
        return self._thread.run(self._run(requests))

    def close(self) -> None:
        self._thread.close()

    async def _run(self, requests: Mapping[int, Request]) -> Results:
        results: Results = {}
        async with self._start_lock:
            attempt = asyncio.create_task(self._attempt(await self._healthy_engine(), requests, results))
            self._running.add(attempt)
            attempt.add_done_callback(self._running.discard)
        if await attempt is not None:
            # Among other batches, a crash says nothing about whose row caused it.
            async with self._start_lock:
                await self._drain()
                await asyncio.to_thread(self._bisect, requests, results)
        return results

    def _bisect(self, requests: Mapping[int, Request], results: Results) -> None:
        """Finishes a batch that was in a crash. It blocks, so it runs outside the event loop."""

        async def run(keys: tuple[int, ...], most_crashes: int) -> None:
            for _ in range(most_crashes):
                crash = await self._attempt(
                    await self._healthy_engine(), {key: requests[key] for key in keys}, results
                )
                if crash is None:
                    return
            raise EngineCrashError(crash)

        left = tuple(key for key in requests if key not in results)
        for key, cause in bisect_crashes(
            left, lambda *args: self._thread.run(run(*args)), results.__contains__
        ):
            results[key] = Failure(requests[key].id, "engine", cause)

    async def _attempt(
        self, engine: StartedEngine, requests: Mapping[int, Request], results: Results
    ) -> str | None:
        """Runs the requests once and adds to `results`. Returns the cause if the engine crashes."""

        async def answer(key: int, request: Request) -> None:
            try:
                async with engine.admit(request) as run:
                    results[key] = await run()
                self._restarts = 0
            except RequestError as error:
                results[key] = Failure(request.id, error.stage, unicode_text(str(error)))

        crash = None
        try:
            async with asyncio.TaskGroup() as group:
                for key, request in requests.items():
                    group.create_task(answer(key, request))
        except* UnavailableError as errors:
            crash = unicode_text(str(errors.exceptions[0]))
        return crash

    async def _healthy_engine(self) -> StartedEngine:
        if self._engine is not None:
            try:
                self._engine.check_health()
            except UnavailableError as error:
                await self._drain()
                self._shut_down()
                self._restarts += 1
                if self._restarts > _MOST_RESTARTS:
                    raise VlmtapError(f"stopped because the engine dies on every row: {error}") from None
        if self._engine is None:
            self._engine = await self._start()
        return self._engine

    async def _drain(self) -> None:
        if self._running:
            await asyncio.wait(self._running)

    def _shut_down(self) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.shutdown()
