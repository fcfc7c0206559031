"""The Prometheus metrics of an engine replica. Ray exports them with `ray_` before each name."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Literal

import ray
from ray.serve import metrics

from vlmtap.errors import BadRequestError
from vlmtap.types.record import Record, RunRequest

Caller = Literal["http", "job"]

_SECONDS = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600]


def metrics_urls() -> list[str]:
    """Returns the metrics URL of each node, which exports the metrics of its own processes."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    return [f"http://{node['NodeManagerAddress']}:{node['MetricsExportPort']}/metrics" for node in nodes]


def upload_seconds() -> metrics.Histogram:
    return _histogram("vlmtap_upload_seconds", "From a shard's last capture until it is durable.")


def _histogram(name: str, description: str) -> metrics.Histogram:
    return metrics.Histogram(name, description, _SECONDS, ("source",))


class EngineMetrics:
    def __init__(self) -> None:
        self._unreported: list[Callable[[], None]] = []
        self._rows = metrics.Counter("vlmtap_rows", "Rows that left the engine.", ("source", "outcome"))
        self._bytes = metrics.Counter("vlmtap_feature_bytes", "Bytes of features captured.", ("source",))
        self._queue = metrics.Gauge("vlmtap_queue_rows", "Rows at each stage.", ("source", "stage"))
        self._queued: Counter[tuple[Caller, str]] = Counter()
        self._wait = _histogram("vlmtap_wait_seconds", "Preparing a row and waiting for room.")
        self._capture = _histogram("vlmtap_capture_seconds", "From entering vLLM to the whole record.")
        self.upload_seconds = upload_seconds()
        self._reporting = asyncio.create_task(self._report())

    @asynccontextmanager
    async def measure(
        self, admission: AbstractAsyncContextManager[RunRequest], source: Caller
    ) -> AsyncIterator[RunRequest]:
        """Wraps `Engine.admit`, and counts and times the row."""
        tags = {"source": source}

        async def measured_run() -> Record:
            with self._stage(source, "running", self._capture):
                record = await run()
            if size := sum(tensor.nbytes for tensor in record.features.values() if tensor is not None):
                self._unreported.append(partial(self._bytes.inc, size, tags))
            return record

        outcome = "cancelled"
        try:
            with ExitStack() as waiting:
                waiting.enter_context(self._stage(source, "waiting", self._wait))
                async with admission as run:
                    waiting.close()
                    yield measured_run
            outcome = "ok"
        except Exception as error:
            outcome = "refused" if isinstance(error, BadRequestError) else "failed"
            raise
        finally:
            self._unreported.append(partial(self._rows.inc, 1, tags | {"outcome": outcome}))

    @contextmanager
    def _stage(self, source: Caller, stage: str, seconds: metrics.Histogram) -> Iterator[None]:
        started = time.monotonic()
        self._queued[source, stage] += 1
        try:
            yield
            self._unreported.append(partial(seconds.observe, time.monotonic() - started, {"source": source}))
        finally:
            self._queued[source, stage] -= 1

    async def _report(self) -> None:
        """Updates Ray's metrics every second.

        Calls into Ray cost far less in a row than one by one, and Ray exports a gauge only when it is set.
        """
        while True:
            updates, self._unreported = self._unreported, []
            for update in updates:
                update()
            for (source, stage), rows in self._queued.items():
                self._queue.set(rows, {"source": source, "stage": stage})
            await asyncio.sleep(1)
