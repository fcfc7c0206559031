"""`vlmtap verify`."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from vlmtap.cli.engine_checks import add_engine_flags, engine_logs, plan_to_check
from vlmtap.cli.flags import add_settings_flags
from vlmtap.cli.output import print_table
from vlmtap.corpus.file_types import is_video
from vlmtap.errors import BadRequestError, UsageError
from vlmtap.io.images import decode_image
from vlmtap.types.request import Image, Video
from vlmtap.types.request_builder import make_request
from vlmtap.types.settings import (
    FrameSettings,
    ModelSettings,
    PromptSettings,
    SamplingSettings,
    take_settings,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model MODEL IMAGE [--tap TAP]... [options]"
    parser.add_argument(
        "images", nargs="*", type=Path, metavar="IMAGE", help="the prompt's images, or its video"
    )
    add_settings_flags(parser, FrameSettings, "video")
    add_settings_flags(parser, PromptSettings, "prompt")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    prompt_settings = take_settings(PromptSettings, vars(args))
    frame_settings = take_settings(FrameSettings, vars(args))
    white_level = take_settings(ModelSettings, vars(args)).white_level
    if len(args.images) == 1 and is_video(args.images[0].name) and args.images[0].is_file():
        images: tuple[Image, ...] = (Video(args.images[0].read_bytes()),)
    else:
        images = tuple(_read_image(path, white_level) for path in args.images)
    request = make_request("verify", images, prompt_settings, frame_settings)
    plan = plan_to_check(args)

    import transformers

    from vlmtap.local.thread import EngineThread
    from vlmtap.verify.adapter import attaches_adapter
    from vlmtap.verify.checks import check_record, with_head_inputs, without_head_readers
    from vlmtap.verify.compare import comparison_table
    from vlmtap.verify.reference import Reference, model_class

    settings, catalog = plan.settings, plan.info.catalog
    if not request.images and "image_embeds" in catalog.points:
        raise UsageError(
            f"{settings.model} is a vision model; give an IMAGE, so that its tower is checked too"
        )
    model_class(plan.checkpoint, catalog.revision)  # refuse before the engine's slow start
    request = replace(
        request,
        sampling=take_settings(SamplingSettings, vars(args)),
        taps=with_head_inputs(plan.info.default_taps, catalog),
        edit_settings=plan.info.default_edit_settings,
    )

    mode = "eager" if plan.load_scope.compiled_points is None else "compiled"
    _say(f"Running {settings.model} in vLLM ({catalog.dtype}, {mode})")
    with engine_logs(args.verbose), EngineThread(replace(plan, needs_verification=False)) as engine:
        if not (args.taps or engine.engine.has_output_head):
            request = replace(request, taps=without_head_readers(request.taps, catalog))
        record = engine.extract(request)
    _say("Running it in transformers")
    if "adapter" in plan.info.identity and not attaches_adapter(plan.info.identity, plan.checkpoint):
        _say("The adapter fits only its authors' class, so both run it merged, and the merge is not checked")
    if not args.verbose:
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
    verdicts = check_record(
        record,
        request,
        catalog,
        lambda dtype: Reference(
            plan.checkpoint,
            dtype,
            settings.processor_args,
            catalog.revision,
            settings.heads,
            plan.info.identity,
        ),
    )
    failed = sum(not verdict.ok for verdict in verdicts)
    print_table(comparison_table(verdicts))
    print(f"\n{failed} of {len(verdicts)} checks fail." if failed else f"\nAll {len(verdicts)} checks pass.")
    return 1 if failed else 0


def _read_image(path: Path, white_level: int | None) -> np.ndarray:
    try:
        return decode_image(path.read_bytes(), white_level)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except BadRequestError as error:
        raise UsageError(f"{path}: {error}") from None


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
