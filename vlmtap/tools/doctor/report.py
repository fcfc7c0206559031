"""Formats the doctor's results for the terminal, and as an anonymous JSON report."""

import json
import platform
import re
from contextlib import suppress
from importlib import metadata

import msgspec
import torch
from tqdm import tqdm

from vlmtap.actors.planning.plan import EnginePlan
from vlmtap.tools.doctor.checks import Check, CheckResults

_PACKAGES = ("vlmtap", "vllm", "torch", "triton", "transformers")
_PATH = re.compile(r"""(?<![\w/])(?:\w+:/|~)?/[^\s'"]+""")
_ADDRESS = re.compile(r"\b\d{1,3}(?:\.\d{1,3}){3}\b")


def check_table(findings: CheckResults) -> list[list[str]]:
    header = ["check", "farthest tap", "median row / limit", "worst row / limit", "verdict"]
    return [header, *map(_check_line, findings.checks)]


def _check_line(check: Check) -> list[str]:
    if not check.differences:
        return [check.name, "", "", "", f"FAILED: {check.error}" if check.error else "no rows"]
    farthest = max(check.differences, key=lambda one: (not one.ok, one.errors.worst))
    errors, limits = farthest.errors, farthest.limits
    figures = [f"{errors.median:.1e} / {limits.median:.1e}", f"{errors.worst:.1e} / {limits.worst:.1e}"]
    return [check.name, farthest.tap, *figures, "ok" if check.ok else "DIFFERENT"]


def remarks(findings: CheckResults, gpu: bool) -> list[str]:
    lines = []
    for number, rank in enumerate(findings.ranks):
        peak, budget = (tqdm.format_sizeof(size, "B") for size in (rank.peak_bytes, rank.budget_bytes))
        over = ", which is OVER it" if rank.peak_bytes > rank.budget_bytes else ""
        lines.append(f"Rank {number}, {rank.device}: a peak of {peak} for a budget of {budget}{over}")
        syncs = [f"  waited for the GPU {count} times at {place}" for place, count in rank.syncs.items()]
        lines += syncs or ["  never waited for the GPU"] * gpu
    return lines + [f"Not checked: {what}" for what in findings.unchecked]


def report_json(plan: EnginePlan, findings: CheckResults) -> str:
    """Return a report with no features, and nothing that names the user, the machine or the checkpoint."""
    settings, config = plan.settings, plan.load_family().config
    found = msgspec.to_builtins(findings)
    for check in found["checks"]:
        check["error"] = check["error"] and _anonymous(check["error"], plan)
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    report = {
        "ok": findings.ok,
        "versions": versions,
        "architectures": config.architectures,
        "dtype": plan.info.catalog.dtype,
        "tensor_parallel": settings.tensor_parallel,
        "pipeline_parallel": settings.pipeline_parallel,
        # Text may be a path or a token.
        "engine_args": {
            name: value if isinstance(value, int | float) else "(left out)"
            for name, value in settings.engine_args.items()
        },
        "extent": msgspec.to_builtins(plan.load_scope),
    }
    return json.dumps(report | found, indent=2) + "\n"


def _anonymous(text: str, plan: EnginePlan) -> str:
    given = [value for value in plan.settings.engine_args.values() if isinstance(value, str)]
    for name in filter(None, (plan.checkpoint, plan.settings.model, platform.node(), *given)):
        text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "(left out)", text)
    return _ADDRESS.sub("(an address)", _PATH.sub("(a path)", text))
