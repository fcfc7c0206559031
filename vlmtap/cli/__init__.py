"""The `vlmtap` command. A command's module imports Ray, torch and the like only when it runs."""

import argparse
import gc
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from types import FrameType
from typing import NoReturn

from vlmtap.actors.warnings_filter import silence_harmless_warnings
from vlmtap.errors import UsageError, VlmtapError

_COMMANDS = {
    "extract": "store the features of a corpus; the same command again resumes",
    "serve": "answer feature requests over HTTP",
    "taps": "list a model's points and their widths, without loading weights",
    "verify": "compare each tap with transformers",
    "doctor": "check this machine's fast path against eager, and write a report",
    "inspect": "describe a store",
    "export": "write one tap of a store as a .npy or safetensors matrix, with its ids",
    "search": "find a store's nearest rows to an image or a text",
    "top": "list and draw the examples in which a latent is strongest",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 done, 3 done with failed rows, 2 bad usage, 128 plus a signal's number, else 1."""
    words = sys.argv[1:] if argv is None else argv
    handlers = {number: signal.signal(number, _interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        args = _parser(words[0] if words else None).parse_args(words)
        return args.run(args)
    except VlmtapError as error:
        print(f"vlmtap: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("vlmtap: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except SystemExit as stop:
        if stop.code != signal.SIGTERM:
            raise
        print("vlmtap: terminated", file=sys.stderr)
        return 128 + signal.SIGTERM
    except BrokenPipeError:  # as in `vlmtap taps | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def run() -> NoReturn:
    """The program's entry point."""
    silence_harmless_warnings()
    status = main()
    gc.freeze()  # Python would take seconds to search torch's and transformers' objects for garbage.
    sys.exit(status)


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = _Parser(prog="vlmtap", description="Internal features of vision-language models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name == chosen:
            module = import_module(f"vlmtap.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def _interrupt(number: int, frame: FrameType | None) -> NoReturn:
    # A second signal would cut the clean-up short and leave processes behind.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # While `ray.init` runs, SIGTERM goes to its handler, which raises the same.
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(number)
