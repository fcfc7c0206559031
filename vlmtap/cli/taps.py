"""`vlmtap taps`."""

import argparse
import re
from collections import defaultdict

from vlmtap.cli.flags import add_settings_flags
from vlmtap.cli.output import print_table
from vlmtap.taps.parser import TAP_FORM
from vlmtap.types.catalog import Catalog
from vlmtap.types.settings import EngineSettings, ModelSettings, take_settings

_BLOCK = re.compile(r"(?<=\.)\d+(?=\.|$)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model MODEL [options]"
    add_settings_flags(parser, ModelSettings)


def run(args: argparse.Namespace) -> int:
    # No weights are loaded, so they need not be read to identify them.
    settings = take_settings(EngineSettings, vars(args) | {"engine_args": {"load_format": "dummy"}})

    from vlmtap.actors.planning.plan import plan_engine

    print_table(point_table(plan_engine(settings, None, generate=False, gpu=False).info.catalog))
    print(f"\nA tap is {TAP_FORM}, such as layer.-2:image:mean. A module path works as POINT.")
    return 0


def point_table(catalog: Catalog) -> list[tuple[str, ...]]:
    """One line per point, with the blocks that are alike folded into N."""
    modules = {point: path for path, point in reversed(catalog.aliases.items())}
    blocks: dict[tuple[str, int, bool, str], list[int]] = defaultdict(list)
    for point in catalog.points.values():
        if point.listed:
            module = modules.get(point.name, "")
            if numbers := _BLOCK.findall(point.name):
                module = _BLOCK.sub("N", module, count=1)
            blocks[_BLOCK.sub("N", point.name), point.width, point.per_token, module] += map(int, numbers)
    rows = [
        (name, _span(numbers), str(width), "token" if per_token else "patch", module)
        for (name, width, per_token, module), numbers in blocks.items()
    ]
    if recipe := catalog.recipe:
        (column,) = (bound.column for bound in catalog.bind([recipe.point]))
        rows.append((recipe.point, "", str(column.width), "request" if column.one_row else "token", ""))
    return [("point", "N", "width", "one row per", "module"), *rows]


def _span(numbers: list[int]) -> str:
    if len(numbers) > 1 and len(numbers) == max(numbers) - min(numbers) + 1:
        return f"{min(numbers)} to {max(numbers)}"
    return ", ".join(map(str, numbers))
