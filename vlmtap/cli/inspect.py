"""`vlmtap inspect`."""

import argparse
import json
from typing import Any

from tqdm import tqdm

from vlmtap.cli.output import print_table
from vlmtap.store import open_store
from vlmtap.store.format.packing import stored_dtype
from vlmtap.types.record import Column


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", metavar="OUTPUT", help="a folder, or s3://bucket/prefix")
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")


def run(args: argparse.Namespace) -> int:
    summary = open_store(args.output).summary()
    if args.json:
        print(json.dumps(summary, indent=2))
        return 0
    # The service adds a row at a time, and has no end to reach.
    settled = summary["reconciled"] or summary["settings"].get("written_by") == "service"
    facts = {
        "store": summary["url"],
        "rows": f"{summary['rows']:,} stored, {summary['failed']:,} failed",
        "shards": f"{summary['shards']:,}, {tqdm.format_sizeof(summary['bytes'], 'B')}",
        "state": None if settled else "a job is writing, or stopped early; run it again to finish",
        **{f"added {one['columns'][0]}": _describe_addition(one) for one in summary["added"]},
        "meta": ", ".join(summary["meta"]),
        **{
            name: value for name, value in summary["settings"].items() if name not in ("taps", "image_policy")
        },
    }
    print_table([(name, _one_line(value)) for name, value in facts.items() if value])
    print()
    print_table(
        [("column", "tap", "shape", "dtype"), *(_describe(Column(**one)) for one in summary["columns"])]
    )
    if errors := summary["first_errors"]:
        print()
        print_table(
            [("failed id", "stage", "cause"), *(list(map(_one_line, one.values())) for one in errors)]
        )
    return 0


def _describe_addition(added: dict[str, Any]) -> str:
    state = "" if added["reconciled"] else "; run its --add-taps job again"
    return f"{added['rows']:,} rows stored, {added['failed']:,} failed, in {added['url']}{state}"


def _describe(column: Column) -> tuple[str, ...]:
    shape = f"[{column.width}]" if column.one_row else f"[rows, {column.width}]"
    return column.name, column.tap, shape, stored_dtype(column)


def _one_line(value: object) -> str:
    """Escapes a value for one line of a terminal, since ids and prompts may hold control characters."""
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value)
