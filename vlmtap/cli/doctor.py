"""`vlmtap doctor`."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from vlmtap.cli.engine_checks import add_engine_flags, engine_logs, plan_to_check
from vlmtap.cli.output import print_table
from vlmtap.errors import UsageError, VlmtapError

if TYPE_CHECKING:
    from vlmtap.actors.planning.plan import EnginePlan
    from vlmtap.tools.doctor.checks import CheckResults


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model MODEL [--tap TAP]... [options]"
    parser.add_argument(
        "--report", type=Path, default=Path("vlmtap-doctor.json"), metavar="FILE", help="default: %(default)s"
    )
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    if args.report.is_dir() or not args.report.parent.is_dir():
        raise UsageError(f"cannot write {args.report}; give --report a file in a folder that exists")
    plan = plan_to_check(args, force_compilation=True)

    from vlmtap.tools.doctor.report import check_table, remarks, report_json

    mode = "eager" if plan.load_scope.compiled_points is None else "compiled"
    device = "GPU" if plan.gpu else "CPU"
    print(f"Running {plan.settings.model} ({plan.info.catalog.dtype}, {device}, {mode})", file=sys.stderr)
    with engine_logs(args.verbose):
        findings = _examine(plan)
    print_table(check_table(findings))
    print("", *remarks(findings, plan.gpu), sep="\n")
    try:
        args.report.write_text(report_json(plan, findings))
    except OSError as error:
        raise UsageError(f"cannot write {args.report}: {error.strerror}; choose another --report") from None
    print(f"\n{'No difference' if findings.ok else 'A check failed'}. The report is in {args.report}")
    return 0 if findings.ok else 1


def _examine(plan: "EnginePlan") -> "CheckResults":
    from vlmtap.local.thread import EngineThread
    from vlmtap.tools.doctor.checks import Check, CheckResults, run_checks

    try:
        thread = EngineThread(plan)
    except UsageError:
        raise
    except VlmtapError as error:
        return CheckResults([Check("the engine's start", error=str(error))])
    with thread:
        return thread.run(run_checks(thread.engine))
