"""`vlmtap serve`."""

import argparse

from vlmtap.cli.flags import add_settings_flags, add_tap_flag, add_verbose_flag
from vlmtap.deployments.service_settings import ServiceSettings
from vlmtap.taps.parser import parse_tap
from vlmtap.types.settings import EditSettings, EngineSettings, take_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model MODEL [--port N] [--tap TAP]... [options]"
    add_tap_flag(parser, "load the whole model, for any tap")
    add_verbose_flag(parser)
    add_settings_flags(parser, EngineSettings, "model")
    add_settings_flags(parser, EditSettings, "edits, unless a request has its own")
    add_settings_flags(parser, ServiceSettings, "service")


def run(args: argparse.Namespace) -> int:
    engine_settings = take_settings(EngineSettings, vars(args))
    service_settings = take_settings(ServiceSettings, vars(args))
    edit_settings = take_settings(EditSettings, vars(args)).loaded()
    for tap in args.taps or ():
        parse_tap(tap)

    from vlmtap.deployments.app import serve_forever

    serve_forever(engine_settings, service_settings, args.taps, args.verbose, edit_settings)
    return 0
