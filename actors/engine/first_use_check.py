"""Compares a model that has no family file with transformers, the first time that it runs on a machine."""

import asyncio
import hashlib
import json
import logging
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

from vlmtap.actors.checkpoints.cache import cache_root
from vlmtap.actors.engine.self_test import CheckableEngine, SelfTest
from vlmtap.actors.planning.plan import EnginePlan
from vlmtap.actors.worker.hooks import NOT_THE_RESIDUAL_STREAM
from vlmtap.errors import CaptureError, UsageError
from vlmtap.types.record import Record
from vlmtap.types.request import Request
from vlmtap.types.settings import DType

_NEW_TOKENS = 3

_log = logging.getLogger(__name__)


def refuse_unverifiable(plan: EnginePlan) -> None:
    """Before any weights load, refuse a model that needs the comparison but cannot be compared."""
    if plan.needs_verification and (reason := _why_unverifiable(plan)):
        _allow_unverified(plan, reason)


async def verify_on_first_use(engine: CheckableEngine) -> None:
    """Raise UsageError if the model differs from transformers', or cannot be compared with it."""
    plan = engine.plan
    if not plan.needs_verification or _why_unverifiable(plan):
        return
    # This imports transformers' models, which takes seconds.
    from vlmtap.verify.checks import default_taps, without_head_readers

    catalog = engine.info.catalog
    # A compiled engine has only the points that it was started with, which may be none of verify's own.
    declared = [f"{bound.tap.point}:all" for bound in catalog.bind(engine.info.checked_taps)]
    taps = list(dict.fromkeys([*default_taps(catalog), *declared]))
    if not engine.has_output_head:
        taps = list(without_head_readers(taps, catalog))
    marker = _pass_marker(plan, taps, (await engine.reports())[0].device)
    if marker.exists():
        return
    _log.info("Comparing %s with transformers, since vlmtap has no family file for it", plan.settings.model)
    request, record = await _run(engine, taps)
    try:
        problems = await asyncio.to_thread(_compare, plan, request, record)
    except UsageError as error:
        _allow_unverified(plan, str(error).partition(";")[0])
        return
    if problems:
        raise UsageError(
            f"vlmtap has no family file for {plan.settings.model}, and vLLM runs it differently from "
            f"transformers ({problems[0]}); `vlmtap verify` shows each tap, and docs/extending.md how to add "
            "a family"
        )
    with suppress(OSError):  # With a read-only cache, each start compares again.
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def _why_unverifiable(plan: EnginePlan) -> str | None:
    from vlmtap.verify.reference import model_class

    if plan.quantised:
        return "it is quantised, so its rounding would hide a fault"
    try:
        model_class(plan.checkpoint, plan.source.revision)
    except UsageError:
        return "transformers does not implement it"
    return None


def _allow_unverified(plan: EnginePlan, reason: str) -> None:
    """Raise UsageError with the reason, unless the user gave `--unverified`."""
    if not plan.settings.unverified:
        raise UsageError(
            f"vlmtap has no family file for {plan.settings.model}, and cannot compare it with transformers: "
            f"{reason}; to use its features unchecked, add --unverified (in Python, unverified=True)"
        )


def _pass_marker(plan: EnginePlan, taps: list[str], device: str) -> Path:
    """Return the path of the file that records a pass for this model, these versions and these taps."""
    versions = [metadata.version(name) for name in ("vlmtap", "vllm", "transformers", "torch")]
    ranks = plan.settings.tensor_parallel, plan.settings.pipeline_parallel
    inputs = [plan.info.identity, plan.info.model_files, versions, device, ranks, taps]
    return cache_root() / "verified" / hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()


async def _run(engine: CheckableEngine, taps: list[str]) -> tuple[Request, Record]:
    self_test = await SelfTest.of(engine)
    request = self_test.example(taps, _NEW_TOKENS if engine.info.can_generate else 0)
    try:
        return request, await self_test.alone(request)
    except CaptureError as error:
        if NOT_THE_RESIDUAL_STREAM not in str(error):
            raise
    # Every tap of a block fails with that error, so only the other points could give wrong rows.
    request = self_test.example([tap for tap in taps if not tap.startswith("layer.")], _NEW_TOKENS)
    return request, await self_test.alone(request)


def _compare(plan: EnginePlan, request: Request, record: Record) -> list[str]:
    """Run the request in transformers, and return a description of each difference."""
    from vlmtap.verify.checks import check_record
    from vlmtap.verify.reference import Reference, float32_bytes

    settings, catalog = plan.settings, plan.info.catalog
    needed, free = float32_bytes(plan.checkpoint, catalog.revision), psutil.virtual_memory().available
    if needed > free:
        raise UsageError(f"that takes {needed / 1e9:.0f} GB of memory, and {free / 1e9:.0f} GB are free")

    def load(dtype: DType) -> Reference:
        return Reference(
            plan.checkpoint, dtype, settings.processor_args, catalog.revision, identity=plan.info.identity
        )

    try:
        comparisons = check_record(record, request, catalog, load)
    except UsageError:
        raise
    except Exception as error:  # transformers' code for an arbitrary model can raise anything.
        raise UsageError(f"transformers fails on it with {error!r:.200}") from error
    return [f"{comparison.name}: {comparison.problem}" for comparison in comparisons if not comparison.ok]
