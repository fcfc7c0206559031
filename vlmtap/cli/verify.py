"""`vlmtap verify`."""

import argparse
import asyncio
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from vlmtap.cli.flags import add_settings_flags, add_tap_flag, add_verbose_flag
from vlmtap.cli.output import logs_to_file, print_table
from vlmtap.errors import BadRequestError, UsageError
from vlmtap.images import decode_image
from vlmtap.record import Record
from vlmtap.request import Request, single_turn
from vlmtap.service import Limits
from vlmtap.settings import EngineSettings, Prompting, Sampling, take_settings
from vlmtap.taps import parse_tap

if TYPE_CHECKING:
    from vlmtap.actors.plan import EnginePlan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model MODEL IMAGE [--tap TAP]... [options]"
    parser.add_argument("images", nargs="*", type=Path, metavar="IMAGE", help="the prompt's image files")
    add_tap_flag(parser, "every kind of point")
    parser.add_argument("--max-new-tokens", default=4, metavar="N", help="tokens to generate (default: 4)")
    add_verbose_flag(parser)
    add_settings_flags(parser, Prompting, "prompt")
    add_settings_flags(parser, EngineSettings, "model", without=("replicas", "max_replicas"))


def run(args: argparse.Namespace) -> int:
    settings = take_settings(EngineSettings, vars(args))
    sampling = take_settings(Sampling, vars(args))
    prompt = single_turn(take_settings(Prompting, vars(args)), len(args.images))
    request = Request("verify", prompt, tuple(map(_read_image, args.images)), sampling=sampling)
    for tap in args.taps or ():
        parse_tap(tap)

    import torch
    import transformers

    from vlmtap.actors.plan import plan_engine
    from vlmtap.verify.compare import verdict_table
    from vlmtap.verify.judge import default_taps, judge
    from vlmtap.verify.reference import Reference, model_class

    plan = plan_engine(
        settings, args.taps, generate=sampling.max_new_tokens > 0, gpu=torch.cuda.is_available()
    )
    catalog = plan.info.catalog
    if not request.images and "image_embeds" in catalog.points:
        raise UsageError(
            f"{settings.model} is a vision model; give an IMAGE, so that its tower is checked too"
        )
    model_class(plan.checkpoint, catalog.revision)  # refuse before the engine's slow start
    request = replace(request, taps=tuple(args.taps or default_taps(catalog)))

    _say(f"Running {settings.model} in vLLM ({catalog.dtype})")
    with ExitStack() as stack:
        if not args.verbose:
            console, log = stack.enter_context(logs_to_file())
            print(f"Log: {log}", file=console)
        record = asyncio.run(_ask_engine(plan, request))
    _say("Running it in transformers")
    if not args.verbose:
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
    verdicts = judge(
        record,
        request,
        catalog,
        lambda dtype: Reference(plan.checkpoint, dtype, plan.settings.processor_args, catalog.revision),
    )
    failed = sum(not verdict.ok for verdict in verdicts)
    print_table(verdict_table(verdicts))
    print(f"\n{failed} of {len(verdicts)} checks fail." if failed else f"\nAll {len(verdicts)} checks pass.")
    return 1 if failed else 0


def _read_image(path: Path) -> np.ndarray:
    try:
        return decode_image(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except BadRequestError as error:
        raise UsageError(f"{path}: {error}") from None


async def _ask_engine(plan: "EnginePlan", request: Request) -> Record:
    from vlmtap.actors.engine import Engine

    engine = await Engine.start(plan)
    try:
        return await engine.extract(request, Limits())
    finally:
        engine.shutdown()


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
