"""Embedding a query with an engine that runs only for it. No Ray cluster is needed."""

import asyncio
import logging
from typing import Any

from vlmtap.actors.hardware import machine_has_gpus
from vlmtap.actors.plan import EnginePlan, plan_engine
from vlmtap.errors import UsageError
from vlmtap.record import Record
from vlmtap.request import Request
from vlmtap.search.identity import difference, engine_settings
from vlmtap.store import Manifest


def plan_for(store: Manifest, flags: dict[str, Any], request: Request) -> EnginePlan:
    """An engine like the store's. `flags` are the engine settings that a store does not record."""
    settings = engine_settings(store.settings, flags)
    generate = request.sampling.max_new_tokens > 0
    plan = plan_engine(
        settings, request.taps, generate=generate, gpu=machine_has_gpus(), recorded=store.settings
    )
    if found := difference(store.settings, plan.info.identity, store.model_files, plan.info.model_files):
        raise UsageError(f"the query would be embedded with {found}; use the files and flags that made it")
    if plan.caveat:
        logging.getLogger(__name__).warning("%s", plan.caveat)
    return plan


def ask_own_engine(plan: EnginePlan, request: Request) -> Record:
    from vlmtap.actors.engine import Engine

    async def ask() -> Record:
        engine = await Engine.start(plan)
        try:
            return await engine.extract(request)
        finally:
            engine.shutdown()

    return asyncio.run(ask())
