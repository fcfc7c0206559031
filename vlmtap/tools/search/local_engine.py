"""Embeds a search's queries with an engine in this process."""

from collections.abc import Iterable, Sequence
from typing import Any

from vlmtap.actors.planning.hardware import machine_has_gpus
from vlmtap.actors.planning.plan import EnginePlan, plan_engine
from vlmtap.deployments.detokenizer import Detokenizer
from vlmtap.errors import UsageError
from vlmtap.local.thread import EngineThread
from vlmtap.store import Manifest
from vlmtap.tools.search.embedder import run_together
from vlmtap.tools.search.identity import difference, engine_settings, head_difference
from vlmtap.types.engine_info import ImageView
from vlmtap.types.record import Record
from vlmtap.types.request import Request


class LocalEmbedder:
    """An `Embedder` that starts its engine when it is first needed."""

    def __init__(self, plan: EnginePlan) -> None:
        self._plan = plan
        self._engine: EngineThread | None = None

    def extract(self, requests: Iterable[Request], names: Sequence[str]) -> list[Record]:
        self._engine = self._engine or EngineThread(self._plan)
        return run_together(self._engine.extract, requests, names)

    def image_view(self) -> ImageView:
        return Detokenizer(self._plan).image_view()

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()
            self._engine = None


def plan_query_engine(store: Manifest, flags: dict[str, Any], request: Request) -> EnginePlan:
    """An engine like the store's. `flags` are the engine settings that a store does not record."""
    settings = engine_settings(store.settings, flags)
    generate = request.sampling.max_new_tokens > 0
    plan = plan_engine(
        settings,
        request.taps,
        generate,
        gpu=machine_has_gpus(),
        recorded=store.settings,
        edit_settings=request.edit_settings,
    )
    digests = plan.info.catalog.head_digests, plan.info.catalog.clamp_digests
    found = difference(store.settings, plan.info.identity, store.model_files, plan.info.model_files)
    if found := found or head_difference(store.settings, request.taps[0], *digests):
        raise UsageError(f"the query would be embedded with {found}; use the files and flags that made it")
    if store.settings.get("embedding") not in (
        None,
        (recipe := plan.info.catalog.recipe) and recipe.digest,
    ):
        raise UsageError("the model now defines another embedding than the store's; restore its files")
    return plan
