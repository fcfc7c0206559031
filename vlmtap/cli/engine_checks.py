"""What `verify` and `doctor` share: the flags and the plan of an engine that is built as a job's would be."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from vlmtap.cli.flags import add_settings_flags, add_tap_flag, add_verbose_flag
from vlmtap.cli.output import logs_to_file
from vlmtap.taps.parser import parse_tap
from vlmtap.types.settings import EditSettings, EngineSettings, SamplingSettings, take_settings

if TYPE_CHECKING:
    from vlmtap.actors.planning.plan import EnginePlan

_NEW_TOKENS = 4


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    add_tap_flag(parser, "every kind of point")
    parser.add_argument(
        "--max-new-tokens",
        default=argparse.SUPPRESS,
        metavar="N",
        help=f"tokens to generate (default: {_NEW_TOKENS}, or none for an embedding or scoring checkpoint)",
    )
    add_verbose_flag(parser)
    add_settings_flags(parser, EngineSettings, "model", without=("replicas", "max_replicas"))
    add_settings_flags(parser, EditSettings, "edits")


@contextmanager
def engine_logs(verbose: bool) -> Iterator[None]:
    if verbose:
        yield
        return
    with logs_to_file() as (console, log):
        print(f"Log: {log}", file=console)
        yield


def plan_to_check(args: argparse.Namespace, force_compilation: bool = False) -> "EnginePlan":
    """Plans the engine. `force_compilation` compiles it if it can be, unless the flags say otherwise.

    If `args` has no `max_new_tokens`, it gets the model's default.
    """
    settings = take_settings(EngineSettings, vars(args))
    new_tokens = take_settings(SamplingSettings, vars(args)).max_new_tokens
    edit_settings = take_settings(EditSettings, vars(args)).loaded()
    for tap in args.taps or ():
        parse_tap(tap)

    from vlmtap.actors.planning.hardware import machine_has_gpus
    from vlmtap.actors.planning.plan import plan_engine
    from vlmtap.verify.checks import default_taps, without_head_readers

    def plan(taps: tuple[str, ...] | None, engine_args: dict[str, object]) -> "EnginePlan":
        chosen = settings.model_copy(update={"engine_args": engine_args})
        return plan_engine(chosen, taps, new_tokens > 0, gpu=machine_has_gpus(), edit_settings=edit_settings)

    whole = plan(None, settings.engine_args | {"enforce_eager": True})
    taps = default_taps(whole.info.catalog)
    if whole.info.catalog.recipe:  # Such a checkpoint is often saved without an output head.
        taps = without_head_readers(taps, whole.info.catalog)
    elif "max_new_tokens" not in args:
        args.max_new_tokens = new_tokens = _NEW_TOKENS
    whole.info.catalog.bind_edits(edit_settings.edits, edit_settings.tensors, new_tokens)
    can_compile = whole.info.catalog.can_compile(edit_settings.edits, edit_settings.tensors)
    compiles = force_compilation and can_compile and whole.load_family().table.known
    forced: dict[str, object] = {"enforce_eager": False} if compiles else {}
    return plan(args.taps or taps, forced | settings.engine_args)
