"""`vlmtap.load`. It starts the engine's process first, so that both import their libraries side by side."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

from vlmtap.actors.preloaded import CHECKPOINT_MODULE, PreloadedProcess, import_modules, one_start_at_a_time
from vlmtap.errors import UsageError
from vlmtap.types.keyword_errors import errors_name_keywords
from vlmtap.types.keywords import LoadKeywords
from vlmtap.types.settings import EditSettings, EngineSettings, check_keywords, take_settings

if TYPE_CHECKING:
    from vlmtap.actors.planning.plan import EnginePlan
    from vlmtap.local.engine import LocalEngine


def load(
    model: str | os.PathLike[str],
    *,
    taps: str | Sequence[str] | None = None,
    verbose: bool = False,
    **settings: Unpack[LoadKeywords],
) -> "LocalEngine":
    """Start an engine on this machine. `settings` are the model flags of `vlmtap serve`, such as `dtype`.

    With `taps`, it loads only what they need, and they are each request's default. So are `edits`
    and their `tensors`. It prints each stage of the start, and with `verbose` also vLLM's log.
    """
    started = time.monotonic()

    def report(stage: str) -> None:
        print(f"vlmtap [{time.monotonic() - started:3.0f} s] {stage}", file=sys.stderr, flush=True)

    values: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
    check_keywords(values, LoadKeywords.__annotations__)
    with errors_name_keywords(), ExitStack() as on_failure:
        edit_settings = take_settings(EditSettings, values)
        engine = take_settings(EngineSettings, values | {"model": os.fspath(model)})
        if (engine.max_replicas or engine.replicas) > 1:
            raise UsageError("load starts one engine; for replicas, use vlmtap.extract or `vlmtap serve`")
        with one_start_at_a_time:
            preloaded = PreloadedProcess()
        on_failure.callback(preloaded.close)
        report(f"Reading the config of {engine.model}")
        import_modules("vlmtap.local.engine", CHECKPOINT_MODULE)
        from vlmtap.local.engine import LocalEngine
        from vlmtap.local.thread import EngineThread

        plan = _plan(engine, [taps] if isinstance(taps, str) else taps, edit_settings)
        loaded = LocalEngine(EngineThread(plan, verbose, preloaded, report))
        on_failure.pop_all()
    report("Ready")
    return loaded


def _plan(engine: EngineSettings, taps: Sequence[str] | None, edit_settings: EditSettings) -> "EnginePlan":
    from vlmtap.actors.planning.hardware import machine_has_gpus
    from vlmtap.actors.planning.plan import plan_engine

    gpu = machine_has_gpus()
    plan = plan_engine(
        engine, taps or None, generate=not taps, gpu=gpu, edit_settings=edit_settings, open_to_edits=True
    )
    return replace(plan, shares_gpu=True)
