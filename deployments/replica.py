"""The Serve replica around one engine."""

import math

import ray

from vlmtap.actors.engine import Engine
from vlmtap.actors.plan import EnginePlan
from vlmtap.batch import Receipt, ShardBatch
from vlmtap.deployments import shards
from vlmtap.record import Record
from vlmtap.request import Request
from vlmtap.service import EngineInfo, Limits


class EngineReplica:
    async def __init__(self, plan: EnginePlan, spans_nodes: bool = False) -> None:  # type: ignore[misc]
        nodes = sum(node["Alive"] for node in ray.nodes())
        host = ray.util.get_node_ip_address() if spans_nodes else None
        self._engine = await Engine.start(plan, host, math.ceil(plan.settings.replicas / nodes))

    async def describe(self) -> EngineInfo:
        return self._engine.info

    async def extract(self, request: Request, limits: Limits | None = None) -> Record:
        return await self._engine.extract(request, limits or Limits())

    async def write_shard(self, batch: ShardBatch) -> Receipt:
        return await shards.write_shard(self._engine, batch)

    async def check_health(self) -> None:
        self._engine.check_health()

    def __del__(self) -> None:
        if hasattr(self, "_engine"):  # It is missing if the start failed.
            self._engine.shutdown()
