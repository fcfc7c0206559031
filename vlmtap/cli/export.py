"""`vlmtap export`."""

import argparse
from pathlib import Path

from vlmtap.errors import UsageError
from vlmtap.store import open_store
from vlmtap.store.export import export_column
from vlmtap.store.reader import refuse_lost_rows, scan_column


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", metavar="STORE", help="a folder, or s3://bucket/prefix")
    parser.add_argument("file", metavar="FILE", help="a local NAME.npy or NAME.safetensors")
    parser.add_argument("--column", metavar="NAME", help="the tap's column, if the store has several")


def run(args: argparse.Namespace) -> int:
    if "://" in args.file:
        raise UsageError(f"cannot write to {args.file}; export to a local file, then copy it there")
    store = open_store(args.store)
    refuse_lost_rows(store)
    scan, path = scan_column(store, args.column), Path(args.file).expanduser()
    done = export_column(scan, path)
    print(f"{path}: {scan.column.name}, [{done.rows}, {scan.column.width}] {done.dtype}")
    print(f"{done.ids_path}: the id {'and the top-k indices ' * scan.column.has_indices}of each row")
    if done.dtype != scan.column.dtype:
        print(f".npy has no {scan.column.dtype}, so the values were widened, exactly; safetensors keeps it")
    if missing := len(store) - done.requests:
        print(f"{missing:,} of {len(store):,} ids have no row, because the tap selected nothing there")
    return 0
