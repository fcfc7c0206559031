"""`vlmtap export`."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from vlmtap.errors import UsageError
from vlmtap.store import Store, open_store
from vlmtap.store.export.arrays import export_column
from vlmtap.store.export.lance import export_lancedb
from vlmtap.store.read.column_names import ColumnResolver
from vlmtap.store.read.store import count_failed, require_complete, scan_column
from vlmtap.types.record import Column


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", metavar="STORE", help="a folder, or s3://bucket/prefix")
    parser.add_argument(
        "file", metavar="FILE", help="a local NAME.npy or NAME.safetensors, or a folder for --format"
    )
    parser.add_argument("--column", metavar="NAME", help="the tap's column, if the store has several")
    parser.add_argument(
        "--format",
        choices=["lancedb", "speculators"],
        help="lancedb writes a database with a vector index. speculators writes a draft model's training "
        "data; --column then takes a range's name, or NAME,NAME,...",
    )
    parser.add_argument(
        "--partial",
        action="store_true",
        help="export a store whose job has not finished, or that has lost a shard",
    )


def run(args: argparse.Namespace) -> int:
    if "://" in args.file:
        raise UsageError(f"cannot write to {args.file}; export to a local file, then copy it there")
    store = open_store(args.store, partial=args.partial)
    export = {"lancedb": _export_lancedb, "speculators": _export_speculators, None: _export_matrix}[
        args.format
    ]
    export(store, args.column, Path(args.file).expanduser(), args.partial)
    return 0


def _check_rows(store: Store, columns: Iterable[Column], partial: bool) -> None:
    if not partial:
        require_complete(store, columns)
    if failed := count_failed(store):
        print(f"{failed:,} of the corpus's rows failed and are not in the store; `vlmtap inspect` shows why")


def _export_speculators(store: Store, columns: str | None, path: Path, partial: bool) -> None:
    # torch takes seconds to import.
    from vlmtap.store.export.speculators import answer_column, export_speculators, pick_blocks

    blocks = pick_blocks(store, columns.split(",") if columns else None)
    layers = list(blocks.values())
    _check_rows(store, filter(None, [*layers, answer_column(store)]), partial)
    rows = export_speculators(store, layers, path)
    print(f"{path}: {rows:,} rows, with {', '.join(column.tap for column in layers)}")
    # speculators numbers the inputs of blocks, and adds the last block's output itself.
    print(f"Train with --target-layer-ids {' '.join(str(block + 1) for block in list(blocks)[:-1])}")
    if missing := len(store) - rows:
        print(f"{missing:,} of {len(store):,} ids were left out: they have no answer, or lack an added tap")


def _export_lancedb(store: Store, column: str | None, path: Path, partial: bool) -> None:
    _check_rows(store, [ColumnResolver(store.url, store.columns).one(column)], partial)
    done = export_lancedb(store, scan_column(store, column), path)
    print(f"{path}: the table {done.table}, with {done.rows:,} rows and a cosine index")
    _report_missing(store, done.rows)


def _report_missing(store: Store, exported: int) -> None:
    if missing := len(store) - exported:
        print(f"{missing:,} of {len(store):,} ids have no row: the tap selected nothing, or was not added")


def _export_matrix(store: Store, column: str | None, path: Path, partial: bool) -> None:
    _check_rows(store, [ColumnResolver(store.url, store.columns).one(column)], partial)
    scan = scan_column(store, column)
    done = export_column(store.url, scan, path)
    print(f"{path}: {scan.column.name}, [{done.rows}, {scan.column.width}] {done.dtype}")
    print(f"{done.ids_path}: the id {'and the top-k indices ' * scan.column.has_indices}of each row")
    if done.dtype != scan.column.dtype:
        print(f".npy has no {scan.column.dtype}, so the values were widened, exactly; safetensors keeps it")
    _report_missing(store, done.requests)
