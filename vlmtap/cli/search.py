"""`vlmtap search`."""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

from pydantic import create_model

from vlmtap.cli.engine_checks import engine_logs
from vlmtap.cli.flags import add_settings_flags, add_verbose_flag
from vlmtap.cli.output import print_table
from vlmtap.errors import UsageError
from vlmtap.store import Manifest, Store, open_store
from vlmtap.store.read.scan import ColumnScan
from vlmtap.store.read.store import scan_column
from vlmtap.tools.search.contact_sheet import (
    QueryResult,
    check_image_root,
    check_sheet,
    check_sheet_size,
    draw_sheet,
)
from vlmtap.tools.search.embedder import Embedder
from vlmtap.tools.search.query import query_request
from vlmtap.tools.search.query_file import Query, read_queries
from vlmtap.tools.search.rerank import Reranker
from vlmtap.tools.search.search import Search
from vlmtap.types.embedding import is_embedding
from vlmtap.types.request import Request
from vlmtap.types.settings import EditSettings, EngineSettings

_CANDIDATES = 30

# The engine settings that a store does not record, or records only as a digest.
_ENGINE_FIELDS: dict[str, Any] = {
    name: (field.annotation, field)
    for name, field in EngineSettings.model_fields.items()
    if name.endswith("_parallel")
    or name in ("adapter", "projector", "vision_tower", "trust_remote_code", "engine_args", "heads")
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s STORE (--image FILE | --text TEXT | --queries FILE) [--column NAME] [options]"
    parser.add_argument("store", metavar="STORE", help="a folder, or s3://bucket/prefix")
    parser.add_argument(
        "--image",
        action="append",
        type=Path,
        metavar="FILE",
        help="an image or FILE.pdf#page=N, sent with the store's prompt (repeatable)",
    )
    parser.add_argument(
        "--text", action="append", help="a text, sent in place of the store's prompt (repeatable)"
    )
    parser.add_argument(
        "--queries", type=Path, metavar="FILE", help="a .txt or .jsonl file with a query on each line"
    )
    parser.add_argument(
        "--system", metavar="TEXT", help="the query's system message, if each row had its own"
    )
    parser.add_argument("--answer", metavar="TEXT", help="the query's answer, if each row had one appended")
    parser.add_argument("--column", metavar="NAME", help="the tap's column, if the store has several")
    parser.add_argument("--top", type=int, default=10, metavar="N", help="rows to show (default: 10)")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each query")
    parser.add_argument(
        "--rerank",
        metavar="MODEL",
        help="order the best hits with this reranker, or with the service at this URL",
    )
    parser.add_argument(
        "--candidates",
        type=int,
        metavar="N",
        help=f"hits to rerank (default: {_CANDIDATES}, or --top if more)",
    )
    parser.add_argument("--sheet", type=Path, metavar="FILE", help="also draw a contact sheet, .png or .jpg")
    parser.add_argument(
        "--image-root", type=Path, metavar="FOLDER", help="the corpus's folder, for --sheet and --rerank"
    )
    parser.add_argument("--url", help="ask this running service instead of starting an engine")
    add_verbose_flag(parser)
    add_settings_flags(parser, create_model("EngineFlags", **_ENGINE_FIELDS), "engine")
    add_settings_flags(parser, EditSettings, "for a store that was made with edits", without=("edits",))


def run(args: argparse.Namespace) -> int:
    _check_flags(args)
    queries, store = _queries(args), open_store(args.store)
    if args.sheet:
        check_sheet(args.sheet, args.image_root, has_meta=bool(store.meta_columns))
        check_sheet_size(len(queries), min(args.top, len(store)))
    if args.rerank:
        check_image_root(args.image_root, has_meta=bool(store.meta_columns))
    scan, tensors = _choose_column(store, args.column), vars(args).get("tensors")
    requests = [
        query_request(
            scan.manifest.settings, scan.column, one.image, one.text, tensors, one.system, one.answer
        )
        for one in queries
    ]
    white_level, root = store.settings.get("white_level"), args.image_root or Path.cwd()
    reranker = Reranker(args.rerank, white_level) if args.rerank else None
    search = Search(store, scan, _embedder(args, scan.manifest, requests[0]), root, tensors)

    starts_engine = not args.url or (reranker and reranker.plan)
    with engine_logs(args.verbose) if starts_engine else nullcontext(), closing(search.embedder):
        records = search.embed(queries, requests)
        if reranker:
            candidates = search.rank(records, args.candidates or max(args.top, _CANDIDATES))
            hits = [own[: args.top] for own in search.rerank(reranker, queries, candidates)]
        else:
            hits = search.rank(records, args.top)
        results = list(map(QueryResult, queries, hits))
        if args.sheet:
            pictures = search.pictures(hits)
            results = search.with_matches(results, records, pictures)

    score_names = ["cosine" if scan.column.one_row else "maxsim", *["rerank"] * bool(reranker)]
    (_print_json if args.json else _print_hits)(results, score_names)
    if args.sheet and (missing := draw_sheet(args.sheet, results, pictures, white_level)):
        shown = len({hit.id for own in hits for hit in own})
        print(f"{len(missing)} of {shown} ids are not images in {root}; see --image-root", file=sys.stderr)
    return 0


def _check_flags(args: argparse.Namespace) -> None:
    if args.top < 1:
        raise UsageError(f"--top must be at least 1, not {args.top}")
    if args.candidates is not None and not args.rerank:
        raise UsageError("--candidates is the number of hits to rerank; add --rerank MODEL, or use --top")
    if args.candidates is not None and args.candidates < args.top:
        raise UsageError(f"--candidates must be at least --top, which is {args.top}; lower --top")
    if args.url and (flags := _engine_flags(args)):
        raise UsageError(f"{min(flags)} is set by whoever starts the service; drop it, or drop --url")


def _queries(args: argparse.Namespace) -> list[Query]:
    texts, images = args.text or [None], args.image or [None]
    if args.queries and (args.text or args.image):
        raise UsageError("--queries holds all of the queries; drop --text and --image")
    if not (args.queries or args.image or all(texts)):
        raise UsageError("say what to search for, with --image FILE or --text TEXT, or with --queries FILE")
    if len({len(texts), len(images)} - {1}) > 1:
        raise UsageError(
            f"{len(texts)} texts and {len(images)} images do not pair up; use --queries FILE.jsonl"
        )
    pairs = zip(range(max(len(texts), len(images))), cycle(texts), cycle(images))
    queries = read_queries(args.queries) if args.queries else [Query(text, image) for _, text, image in pairs]
    return [
        replace(
            one,
            system=args.system if one.system is None else one.system,
            answer=args.answer if one.answer is None else one.answer,
        )
        for one in queries
    ]


def _choose_column(store: Store, name: str | None) -> ColumnScan:
    """Without a name, prefer the only `embedding`, and then the only `[width]` column."""
    embeddings = [column.name for column in store.columns.values() if is_embedding(column.tap)]
    vectors = [column.name for column in store.columns.values() if column.one_row]
    only = next((names[0] for names in (embeddings, vectors) if len(names) == 1), None)
    scan = scan_column(store, name or only)
    if scan.column.has_indices and not scan.column.one_row:
        raise UsageError(f"the token vectors of {scan.column.tap} are sparse; search another column")
    if not len(store):
        raise UsageError(f"{store.url} has no rows yet; `vlmtap inspect` shows its state")
    return scan


def _engine_flags(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name in _ENGINE_FIELDS}


def _embedder(args: argparse.Namespace, store: Manifest, request: Request) -> Embedder:
    if args.url:
        from vlmtap.tools.search.service import ServiceEmbedder

        return ServiceEmbedder(args.url, store, request.taps[0])

    from vlmtap.tools.search.local_engine import LocalEmbedder, plan_query_engine

    plan = plan_query_engine(store, _engine_flags(args), request)
    print(f"Loading {plan.settings.model} ({plan.info.catalog.dtype})", file=sys.stderr, flush=True)
    return LocalEmbedder(plan)


def _print_json(results: Sequence[QueryResult], score_names: Sequence[str]) -> None:
    for result in results:
        hits = [{"id": hit.id, **dict(zip(score_names, hit.scores, strict=True))} for hit in result.hits]
        print(json.dumps({"query": result.query.name, "hits": hits}))


def _print_hits(results: Sequence[QueryResult], score_names: Sequence[str]) -> None:
    for number, result in enumerate(results):
        if len(results) > 1:
            print("\n" * bool(number) + f"query {number + 1}: {_printable(result.query.name)}")
        rows = [
            (rank, *(f"{score:.4f}" for score in hit.scores), _printable(hit.id))
            for rank, hit in enumerate(result.hits, 1)
        ]
        print_table([("rank", *score_names, "id"), *rows])


def _printable(text: str) -> str:
    """Ids and queries may hold line breaks and terminal escapes."""
    return text if text.isprintable() else json.dumps(text)
