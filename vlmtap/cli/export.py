"""`vlmtap export`."""

import argparse
from pathlib import Path

from vlmtap.errors import UsageError
from vlmtap.store import Store, open_store
from vlmtap.store.export import export_column
from vlmtap.store.picking import block_of
from vlmtap.store.reader import refuse_lost_rows, scan_column


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", metavar="STORE", help="a folder, or s3://bucket/prefix")
    parser.add_argument(
        "file", metavar="FILE", help="a local NAME.npy or NAME.safetensors, or a folder for speculators"
    )
    parser.add_argument("--column", metavar="NAME", help="the tap's column, if the store has several")
    parser.add_argument(
        "--format",
        choices=["speculators"],
        help="write a draft model's training data; --column then takes a range's name, or NAME,NAME,...",
    )


def run(args: argparse.Namespace) -> int:
    if "://" in args.file:
        raise UsageError(f"cannot write to {args.file}; export to a local file, then copy it there")
    store = open_store(args.store)
    refuse_lost_rows(store)
    export = _export_speculators if args.format else _export_matrix
    export(store, args.column, Path(args.file).expanduser())
    return 0


def _export_speculators(store: Store, columns: str | None, path: Path) -> None:
    from vlmtap.store.speculators import export_speculators  # torch takes seconds to import

    done = export_speculators(store, columns.split(",") if columns else None, path)
    *inputs, last = done.layers
    print(f"{path}: {done.rows:,} rows, with {', '.join(column.tap for column in done.layers)}")
    # Its layer ids count the inputs of blocks.
    numbers = [block + 1 for column in inputs if (block := block_of(column) or 0) >= 0]
    if len(numbers) == len(inputs):
        print(f"Train with --target-layer-ids {' '.join(map(str, numbers))}")
    print(f"speculators takes {last.tap} for the model's last block")
    if missing := len(store) - done.rows:
        print(f"{missing:,} of {len(store):,} ids were left out: they have no answer, or lack an added tap")


def _export_matrix(store: Store, column: str | None, path: Path) -> None:
    scan = scan_column(store, column)
    done = export_column(store.url, scan, path)
    print(f"{path}: {scan.column.name}, [{done.rows}, {scan.column.width}] {done.dtype}")
    print(f"{done.ids_path}: the id {'and the top-k indices ' * scan.column.has_indices}of each row")
    if done.dtype != scan.column.dtype:
        print(f".npy has no {scan.column.dtype}, so the values were widened, exactly; safetensors keeps it")
    if missing := len(store) - done.requests:
        print(
            f"{missing:,} of {len(store):,} ids have no row: the tap selected nothing, or is yet to be added"
        )
