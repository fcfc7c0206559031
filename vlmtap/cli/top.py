"""`vlmtap top`."""

import argparse
import json
import sys
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import create_model

from vlmtap.cli.flags import add_settings_flags
from vlmtap.cli.output import print_table
from vlmtap.errors import UsageError
from vlmtap.store import Store, open_store
from vlmtap.store.read.store import scan_column
from vlmtap.tools.search.contact_sheet import check_sheet, check_sheet_size, save_grid
from vlmtap.tools.search.image_files import row_pictures
from vlmtap.tools.top.drawing import draw_example, plain_picture
from vlmtap.types.record import Column
from vlmtap.types.settings import EngineSettings

if TYPE_CHECKING:
    from vlmtap.tools.top.tiles import TileMaker

# The settings that loading the model's processor may need, and that a store does not supply.
_MODEL_FIELDS: dict[str, Any] = {
    name: (field.annotation, field)
    for name, field in EngineSettings.model_fields.items()
    if name in ("adapter", "projector", "vision_tower", "trust_remote_code")
}

_Example = tuple[str, int, float]
"""An id, a position and a value."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s STORE --latent N [--column NAME] [--sheet FILE] [options]"
    parser.add_argument("store", metavar="STORE", help="a folder, or s3://bucket/prefix")
    parser.add_argument("--column", metavar="NAME", help="the tap's column, if the store has several")
    parser.add_argument("--latent", type=int, required=True, metavar="N", help="the latent's index")
    parser.add_argument("--top", type=int, default=16, metavar="N", help="examples to show (default: 16)")
    parser.add_argument("--sheet", type=Path, metavar="FILE", help="also draw them, as .png or .jpg")
    parser.add_argument("--image-root", type=Path, metavar="FOLDER", help="the corpus's folder, for --sheet")
    add_settings_flags(parser, create_model("ModelFlags", **_MODEL_FIELDS), "model, for --sheet")


def run(args: argparse.Namespace) -> int:
    if args.top < 1:
        raise UsageError(f"--top must be at least 1, not {args.top}")
    store = open_store(args.store)
    if args.sheet:
        check_sheet(args.sheet, args.image_root, has_meta=bool(store.meta_columns))
        check_sheet_size(1, args.top)
    column = scan_column(store, args.column).column
    (found,) = store.top_examples(column.name, latents=[args.latent], k=args.top).values()
    if not found.ids:
        raise UsageError(f"latent {args.latent} of {column.name} fires in no stored row; choose another")
    examples = list(zip(found.ids, found.positions.tolist(), found.values.tolist(), strict=True))
    # Ids may hold line breaks and terminal escapes.
    rows = [
        (rank, f"{value:.4g}", "-" if column.one_row else position, x if x.isprintable() else json.dumps(x))
        for rank, (x, position, value) in enumerate(examples, 1)
    ]
    print_table([("rank", "value", "position", "id"), *rows])
    if args.sheet:
        _draw(args, store, column, examples)
    return 0


def _draw(args: argparse.Namespace, store: Store, column: Column, examples: list[_Example]) -> None:
    @cache
    def tiles() -> "TileMaker":
        from vlmtap.tools.top.tiles import TileMaker  # It imports transformers, which takes seconds.

        flags = {name: value for name, value in vars(args).items() if name in _MODEL_FIELDS}
        return TileMaker(store.settings, column, flags)

    root = args.image_root or Path.cwd()
    sources = row_pictures(store, [row_id for row_id, _, _ in examples], root)
    cells = []
    for rank, (row_id, position, value) in enumerate(examples, 1):
        source, title = sources.get(row_id), f"{rank}.  {value:.4g}"
        picture = plain_picture(source, store.settings.get("white_level")) if source else None
        if source and picture and not column.one_row:
            find_tile = partial(tiles().tile, source)
            lit = draw_example(store[row_id], column.name, args.latent, position, find_tile)
            picture, title = lit or picture, f"{title} at {position}" + ("" if lit else ", not shown")
        cells.append((picture, title, row_id))
    save_grid(args.sheet, cells)
    if missing := sum(picture is None for picture, _, _ in cells):
        print(f"{missing} of {len(cells)} ids are not images in {root}; see --image-root", file=sys.stderr)
