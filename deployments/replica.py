"""The Serve replica around one engine."""

import asyncio
import math
import os
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial

import ray
from ray import serve

from vlmtap.actors.engine import Engine
from vlmtap.actors.planning.plan import EnginePlan
from vlmtap.actors.preloaded import CHECKPOINT_MODULE, PreloadedProcess, import_modules
from vlmtap.deployments import shard_writing
from vlmtap.deployments.batch import Activity, BatchResult, ShardBatch
from vlmtap.deployments.cluster_state import activity_state
from vlmtap.deployments.detokenizer import Detokenizer
from vlmtap.deployments.metrics import EngineMetrics
from vlmtap.deployments.nodes import materialise_for_ranks
from vlmtap.deployments.placement import cluster_nodes
from vlmtap.deployments.proxy import keep_to_loopback
from vlmtap.deployments.status import STAGE, engine_state
from vlmtap.deployments.tokenizer_options import Retokenizer, TokenizerOptions
from vlmtap.errors import UnavailableError, UsageError, VlmtapError
from vlmtap.types.engine_info import EngineInfo, ImageView, Limits
from vlmtap.types.record import PreparedInput, Record, RunRequest
from vlmtap.types.request import Request
from vlmtap.types.streaming import AnswerOptions, AnswerStream, Delta

_REPORT_EVERY_S = 1


class EngineReplica:
    async def __init__(self, plan: EnginePlan, spans_nodes: bool = False) -> None:  # type: ignore[misc]
        keep_to_loopback()
        preloaded = PreloadedProcess()
        self._cluster_state = engine_state(serve.get_replica_context().app_name)
        self._cluster_state.clear()
        host = ray.util.get_node_ip_address() if spans_nodes else None
        try:
            if spans_nodes:
                # vLLM's core is a process of its own, which must join this cluster to start the ranks.
                os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
                materialise_for_ranks(plan.source)
            import_modules(CHECKPOINT_MODULE)
            report = partial(self._cluster_state.put, STAGE)
            self._engine = await Engine.start(
                plan, host, engines_on_node(plan), preloaded=preloaded, report=report
            )
            self._metrics, self._detokenizer = EngineMetrics(), Detokenizer(plan)
        except Exception as error:
            preloaded.close()
            # Only the traceback's text leaves a constructor, so its last line must say it all.
            kind = UsageError if isinstance(error, UsageError) else VlmtapError
            text = str(error) if isinstance(error, VlmtapError) else f"{type(error).__name__}: {error}"
            raise kind(" ".join(text.split())) from error
        self._retokenizer = Retokenizer(plan, self._engine.layout)
        self._batches: dict[_MeasuredEngine, str] = {}
        self._reporting = asyncio.create_task(self._report_activity())

    async def describe(self) -> EngineInfo:
        return self._engine.info

    async def extract(self, request: Request, limits: Limits | None = None) -> Record:
        return await self._run(request, limits or Limits())

    async def generate(
        self, request: Request, limits: Limits, options: AnswerOptions
    ) -> AsyncIterator[Delta]:
        answer = AnswerStream(options)
        async with aclosing(answer.deltas(self._run(request, limits, answer))) as deltas:
            async for delta in deltas:
                yield delta

    async def _run(self, request: Request, limits: Limits, answer: AnswerStream | None = None) -> Record:
        admission = self._engine.admit(request, limits, urgent=True, answer=answer)
        async with self._metrics.measure(admission, "http") as run:
            return await run()

    async def write_shard(self, batch: ShardBatch) -> BatchResult:
        engine = _MeasuredEngine(self._engine, self._metrics)
        self._batches[engine] = batch.target.url
        try:
            batch_result = await shard_writing.write_shard(engine, batch)
        finally:
            del self._batches[engine]
        if engine.last_capture is not None:
            self._metrics.upload_seconds.observe(time.monotonic() - engine.last_capture, {"source": "job"})
        return batch_result

    async def prepared_input(self, request: Request) -> PreparedInput:
        return await self._engine.prepared_input(request)

    async def tokenize(self, request: Request, options: TokenizerOptions) -> list[int] | None:
        return await self._retokenizer.token_ids(request, options)

    async def detokenize(self, token_ids: list[int]) -> list[str]:
        return await asyncio.to_thread(self._detokenizer.detokenize, token_ids)

    async def image_view(self) -> ImageView:
        return await asyncio.to_thread(self._detokenizer.image_view)

    async def check_health(self) -> None:
        try:
            self._engine.check_health()
        except UnavailableError as error:
            self._cluster_state.put("death", str(error))
            raise

    async def _report_activity(self) -> None:
        name = secrets.token_hex(8)
        while True:
            await asyncio.sleep(_REPORT_EVERY_S)
            for store in set(self._batches.values()):
                rows = sum(engine.rows for engine, url in self._batches.items() if url == store)
                await asyncio.to_thread(
                    activity_state(store).put, name, Activity(rows, self._engine.waits_for())
                )

    def __del__(self) -> None:
        if hasattr(self, "_engine"):  # It is missing if the start failed.
            self._engine.shutdown()


def engines_on_node(plan: EnginePlan) -> int:
    """Returns how many engines share this node's cores. With GPUs, that is as many as they can hold."""
    nodes = cluster_nodes()
    if not plan.gpu:
        return math.ceil(plan.settings.replicas / len(nodes))
    gpus = next(node.gpus for node in nodes if node.id == ray.get_runtime_context().get_node_id())
    return min(max(gpus // plan.ranks, 1), plan.info.replicas)


class _MeasuredEngine:
    """Wraps the engine for one batch of a job, and counts and times the batch's rows."""

    def __init__(self, engine: Engine, metrics: EngineMetrics) -> None:
        self._engine, self._metrics = engine, metrics
        self.last_capture: float | None = None
        self.rows = 0

    def check_health(self) -> None:
        self._engine.check_health()

    @asynccontextmanager
    async def admit(self, request: Request) -> AsyncIterator[RunRequest]:
        async with self._metrics.measure(self._engine.admit(request), "job") as run:

            async def counted_run() -> Record:
                record = await run()
                self.last_capture = time.monotonic()
                self.rows += 1
                return record

            yield counted_run
