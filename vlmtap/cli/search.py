"""`vlmtap search`."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from pydantic import create_model

from vlmtap.cli.engine_checks import engine_logs
from vlmtap.cli.flags import add_settings_flags, add_verbose_flag
from vlmtap.cli.output import print_table
from vlmtap.errors import UsageError
from vlmtap.store import Manifest, open_store
from vlmtap.store.read.store import scan_column
from vlmtap.tools.search.contact_sheet import check_sheet, draw_sheet
from vlmtap.tools.search.image_files import image_files
from vlmtap.tools.search.neighbours import best_by_maxsim, nearest
from vlmtap.tools.search.query import query_request
from vlmtap.types.embedding import is_embedding
from vlmtap.types.record import Record
from vlmtap.types.request import Request
from vlmtap.types.settings import EditSettings, EngineSettings

# The engine settings that a store does not record, or records only as a digest.
_ENGINE_FIELDS: dict[str, Any] = {
    name: (field.annotation, field)
    for name, field in EngineSettings.model_fields.items()
    if name.endswith("_parallel")
    or name in ("adapter", "projector", "vision_tower", "trust_remote_code", "engine_args", "heads")
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s STORE (--image FILE | --text TEXT) [--column NAME] [options]"
    parser.add_argument("store", metavar="STORE", help="a folder, or s3://bucket/prefix")
    parser.add_argument("--image", type=Path, metavar="FILE", help="an image, sent with the store's prompt")
    parser.add_argument("--text", help="a text, sent in place of the store's prompt")
    parser.add_argument(
        "--system", metavar="TEXT", help="the query's system message, if each row had its own"
    )
    parser.add_argument("--answer", metavar="TEXT", help="the query's answer, if each row had one appended")
    parser.add_argument("--column", metavar="NAME", help="a pooled tap's column, if the store has several")
    parser.add_argument("--top", type=int, default=10, metavar="N", help="rows to show (default: 10)")
    parser.add_argument("--sheet", type=Path, metavar="FILE", help="also draw a contact sheet, .png or .jpg")
    parser.add_argument("--image-root", type=Path, metavar="FOLDER", help="the corpus's folder, for --sheet")
    parser.add_argument("--url", help="ask this running service instead of starting an engine")
    add_verbose_flag(parser)
    add_settings_flags(parser, create_model("EngineFlags", **_ENGINE_FIELDS), "engine")
    add_settings_flags(parser, EditSettings, "for a store that was made with edits", without=("edits",))


def run(args: argparse.Namespace) -> int:
    _check(args)
    store = open_store(args.store)
    if args.sheet:
        check_sheet(args.sheet, args.image_root, has_meta=bool(store.meta_columns))
    embeddings = [name for name, column in store.columns.items() if is_embedding(column.tap)]
    name = args.column or (embeddings[0] if len(embeddings) == 1 else None)
    scan = scan_column(store, name, one_row=None if name in embeddings else True)
    if not len(store):
        raise UsageError(f"{store.url} has no rows yet; `vlmtap inspect` shows its state")
    request = query_request(
        scan.manifest.settings,
        scan.column,
        args.image,
        args.text,
        vars(args).get("tensors"),
        args.system,
        args.answer,
    )
    record = _embed(args, scan.manifest, request)
    query, indices = record.features[scan.column.name], record.indices.get(scan.column.name)
    if query is None:
        raise UsageError(f"{scan.column.tap} selects no row of this query; search another column")

    if scan.column.one_row:
        hits = nearest(scan, query.numpy(), args.top, None if indices is None else indices.numpy())
    elif indices is None:
        hits = best_by_maxsim(scan, query.numpy(), args.top)
    else:
        raise UsageError(f"the token vectors of {scan.column.tap} are sparse; search another column")
    # Ids may hold line breaks and terminal escapes.
    rows = [
        (rank, f"{hit.cosine:.4f}", hit.id if hit.id.isprintable() else json.dumps(hit.id))
        for rank, hit in enumerate(hits, 1)
    ]
    print_table([("rank", "cosine" if scan.column.one_row else "maxsim", "id"), *rows])
    if args.sheet:
        root = args.image_root or Path.cwd()
        files = image_files(store, [hit.id for hit in hits], root)
        if missing := draw_sheet(
            args.sheet, args.image or args.text, hits, files, store.settings.get("white_level")
        ):
            print(f"{missing} of {len(hits)} ids are not images in {root}; see --image-root", file=sys.stderr)
    return 0


def _check(args: argparse.Namespace) -> None:
    if args.image is None and not args.text:
        raise UsageError("say what to search for, with --image FILE or --text TEXT")
    if args.top < 1:
        raise UsageError(f"--top must be at least 1, not {args.top}")
    if args.url and (flags := _engine_flags(args)):
        raise UsageError(f"{min(flags)} is set by whoever starts the service; drop it, or drop --url")


def _engine_flags(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name in _ENGINE_FIELDS}


def _embed(args: argparse.Namespace, store: Manifest, request: Request) -> Record:
    if args.url:
        from vlmtap.tools.search.service import ask_service

        return ask_service(args.url, store, request)

    from vlmtap.local.thread import EngineThread
    from vlmtap.tools.search.local_engine import plan_query_engine

    plan = plan_query_engine(store, _engine_flags(args), request)
    print(f"Loading {plan.settings.model} ({plan.info.catalog.dtype})", file=sys.stderr, flush=True)
    with engine_logs(args.verbose), EngineThread(plan) as engine:
        return engine.extract(request)
