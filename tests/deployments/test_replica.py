import asyncio
import os
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import pytest

from vlmtap.deployments import replica


@pytest.mark.parametrize(("spans_nodes", "address"), [(True, "head:6379"), (False, "as it was")])
def test_an_engine_that_spans_nodes_is_told_its_cluster(monkeypatch, spans_nodes, address):
    async def start(*_, **__):
        return SimpleNamespace(address=os.environ["RAY_ADDRESS"], layout=None, shutdown=lambda: None)

    async def build():
        one = object.__new__(replica.EngineReplica)
        await one.__init__(MagicMock(), spans_nodes)
        return one._engine

    mocked = ("ray", "serve", "keep_to_loopback", "engine_state", "engines_on_node", "EngineMetrics")
    for name in (*mocked, "materialise_for_ranks", "PreloadedProcess"):
        monkeypatch.setattr(replica, name, MagicMock())
    replica.ray.get_runtime_context().gcs_address = "head:6379"
    monkeypatch.setattr(replica, "Engine", SimpleNamespace(start=start))
    monkeypatch.setenv("RAY_ADDRESS", "as it was")
    assert asyncio.run(build()).address == address


def test_a_job_that_resumes_can_ask_how_the_engine_prepares_a_row():
    one = object.__new__(replica.EngineReplica)
    one._engine = MagicMock(prepared_input=AsyncMock(side_effect={"row": "prepared"}.get))
    assert asyncio.run(one.prepared_input("row")) == "prepared"
