"""Finds the image files of a store's rows. A store keeps their paths, not their pixels."""

from collections.abc import Iterator
from os.path import isfile
from pathlib import Path, PurePath
from typing import Any

from vlmtap.corpus.columns.roles import plain_name
from vlmtap.corpus.file_types import is_image
from vlmtap.io.locations import resolve
from vlmtap.store import Store

_IMAGE_WORDS = ("image", "img")


def image_files(store: Store, ids: list[str], root: Path) -> list[Path | None]:
    """Each row's first image: at the path in its corpus columns, or else at its id."""
    named = store.settings.get("corpus", {}).get("image_column") or ""
    first = plain_name(named if isinstance(named, str) else named[0])

    def precedence(column: str) -> tuple[bool, bool, int]:
        name = plain_name(column)
        return name != first, not name.startswith(_IMAGE_WORDS), len(name)

    columns = sorted(store.meta_columns, key=precedence)
    paths = (_paths(row, columns, root) for row in store.table([], ids).to_pylist())
    return [next((Path(path) for path in candidates if isfile(path)), None) for candidates in paths]


def _paths(row: dict[str, Any], columns: list[str], root: Path) -> Iterator[str]:
    for column in columns:
        value = row[column][0] if isinstance(row[column], list) and row[column] else row[column]
        if isinstance(value, str) and is_image(value.strip()):
            yield resolve(str(root), value.strip())
            break  # Do not fall back on another column, such as a mask.
    name = PurePath(row["id"])
    if not name.is_absolute() and ".." not in name.parts:
        yield str(root / name)
