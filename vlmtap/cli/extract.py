"""`vlmtap extract`."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from vlmtap.cli.flags import add_settings_flags, add_tap_flag, add_verbose_flag
from vlmtap.cli.output import logs_to_file, print_table
from vlmtap.corpus import CorpusSettings
from vlmtap.jobs.job import SETTING_NAMES, Job
from vlmtap.jobs.settings import JobSettings
from vlmtap.taps.parser import DEFAULT_TAP
from vlmtap.types.settings import (
    EditSettings,
    EngineSettings,
    FrameSettings,
    PromptSettings,
    SamplingSettings,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s INPUT OUTPUT --model MODEL [--tap TAP]... [options]"
    parser.add_argument("input", metavar="INPUT", help="a folder, glob, archive or manifest, local or on S3")
    parser.add_argument("output", metavar="OUTPUT", help="a folder, or s3://bucket/prefix")
    add_tap_flag(parser, DEFAULT_TAP)
    parser.add_argument(
        "--dry-run", action="store_true", help="print rows, shapes and sizes; load no weights"
    )
    add_verbose_flag(parser)
    add_settings_flags(parser, EngineSettings, "model", required=False)
    add_settings_flags(parser, PromptSettings, "prompt")
    add_settings_flags(parser, FrameSettings, "video")
    add_settings_flags(parser, SamplingSettings, "generation")
    add_settings_flags(parser, EditSettings, "edits")
    add_settings_flags(parser, CorpusSettings, "corpus")
    add_settings_flags(parser, JobSettings, "job")


def run(args: argparse.Namespace) -> int:
    values = {name: value for name, value in vars(args).items() if name in SETTING_NAMES}
    job = Job.check(args.input, args.output, args.taps, values)
    return _preview(job, args.verbose) if args.dry_run else _extract(job, args.verbose)


def _extract(job: Job, verbose: bool) -> int:
    from vlmtap.jobs.extraction import run_job

    with _console(verbose) as (console, log):
        summary = run_job(job, console, verbose=True, log=log)
    print(summary)
    return 3 if summary.failed else 0


def _preview(job: Job, verbose: bool) -> int:
    from vlmtap.jobs.preview import preview_job

    with _console(verbose):
        preview = preview_job(job, verbose)
    print(preview.startup_report, end="\n\n")
    print_table(preview.table())
    print(preview)
    return 0


@contextmanager
def _console(verbose: bool) -> Iterator[tuple[TextIO, str | None]]:
    if verbose:
        yield sys.stderr, None
    else:
        with logs_to_file() as (console, log):
            yield console, log
