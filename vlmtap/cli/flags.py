"""Flags made from the settings classes, so that a setting is spelled out only once."""

import argparse
import json
from pathlib import Path
from typing import Any, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from vlmtap.taps.parser import TAP_FORM


def add_settings_flags(
    parser: argparse.ArgumentParser,
    kind: type[BaseModel],
    title: str | None = None,
    required: bool = True,
    without: tuple[str, ...] = (),
) -> None:
    """One flag per field. Read them back with `take_settings(kind, vars(args))`.

    A flag that is not given is absent from the namespace: defaults and checks stay with the class.
    """
    group = parser.add_argument_group(title) if title else parser
    for name, field in kind.model_fields.items():
        if name in without:
            continue
        options = _options(name, field)
        repeats = options.get("action") in ("append", _SetKey, _SetPath)
        description = (field.description or "").replace("%", "%%")
        if repeats:
            description += " (repeatable)"
        elif not field.is_required() and field.default is not None and field.annotation is not bool:
            description += f" (default: {field.default})".replace("%", "%%")
        group.add_argument(
            "--" + (name.removesuffix("s") if repeats else name).replace("_", "-"),
            dest=name,
            default=argparse.SUPPRESS,
            required=required and field.is_required(),
            help=description,
            **options,
        )


def add_tap_flag(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--tap",
        dest="taps",
        action="append",
        metavar="TAP",
        help=f"{TAP_FORM}, such as layer.8:image:mean (repeatable; default: {default})",
    )


def add_verbose_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-v", "--verbose", action="store_true", help="show Ray's and vLLM's logs")


def _options(name: str, field: FieldInfo) -> dict[str, Any]:
    origin = get_origin(field.annotation)
    if field.annotation is bool:
        return {"action": argparse.BooleanOptionalAction if field.default else "store_true"}
    if field.annotation == dict[str, Path] or name == "tensors":
        return {"action": _SetPath, "metavar": "KEY=PATH"}
    if origin is dict:
        return {"action": _SetKey, "metavar": "KEY=VALUE"}
    if origin in (tuple, list):
        return {"action": "append", "metavar": name.removesuffix("s").upper()}
    return {"metavar": "N" if field.annotation in (int, int | None) else name.rpartition("_")[2].upper()}


class _SetKey(argparse.Action):
    """Collects KEY=VALUE pairs. A value is JSON if it parses as JSON, else the text itself."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        key, equals, text = values.partition("=")
        if not key or not equals:
            raise argparse.ArgumentError(self, f"write it as KEY=VALUE, not {values!r}")
        vars(namespace).setdefault(self.dest, {})[key.replace("-", "_")] = self._parse(text)

    def _parse(self, text: str) -> Any:
        try:
            # As text, Python's spelling of False would be true.
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except json.JSONDecodeError as error:
            if text.startswith(("{", "[")):
                raise argparse.ArgumentError(self, f"{text!r} is not valid JSON: {error.msg}") from None
            return text


class _SetPath(_SetKey):
    """Collects KEY=PATH pairs. A path is never parsed as JSON, since a folder may be called 12."""

    def _parse(self, text: str) -> Any:
        return text
