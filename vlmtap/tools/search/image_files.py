"""Finds the image files of a store's rows. A store keeps their paths, not their pixels."""

import re
from collections.abc import Iterator
from os.path import isfile
from pathlib import Path, PurePath
from typing import Any

from vlmtap.corpus.columns.roles import plain_name
from vlmtap.corpus.file_types import DOCUMENT_NAME, is_image
from vlmtap.io.documents import split_page
from vlmtap.io.locations import resolve
from vlmtap.store import Store
from vlmtap.tools.search.pictures import Picture

_IMAGE_WORDS = ("image", "img")
_PAGE_COLUMN = re.compile(r"_*page")
"""A job that reads documents ends the corpus's columns with this one."""


def row_pictures(store: Store, ids: list[str], root: Path) -> dict[str, Picture]:
    """Return each row's first image or its page: at the path in its corpus columns, or else at its id.

    A row whose file is not there is left out.
    """
    named = store.settings.get("corpus", {}).get("image_column") or ""
    first = plain_name(named if isinstance(named, str) else named[0])

    def precedence(column: str) -> tuple[bool, bool, int]:
        name = plain_name(column)
        return name != first, not name.startswith(_IMAGE_WORDS), len(name)

    columns = sorted(store.meta_columns, key=precedence)
    page_column = next(filter(_PAGE_COLUMN.fullmatch, store.meta_columns[-1:]), "")
    found = {}
    for row in store.table([], ids).to_pylist():
        page = split_page(row["id"])[1] or row.get(page_column)
        pictures = (_picture(address, page) for address in _addresses(row, columns, root))
        if picture := next((one for one in pictures if isfile(one.path)), None):
            found[row["id"]] = picture
    return found


def _picture(address: str, page: object) -> Picture:
    """The picture at `address`. If that is a whole document, the row's own `page` of it."""
    if isinstance(page, int) and re.search(DOCUMENT_NAME, address):
        return Picture(Path(address), page)
    return Picture.at(Path(address))


def _addresses(row: dict[str, Any], columns: list[str], root: Path) -> Iterator[str]:
    for column in columns:
        value = row[column][0] if isinstance(row[column], list) and row[column] else row[column]
        if isinstance(value, str) and is_image(value.strip()):
            yield resolve(str(root), value.strip())
            break  # Do not fall back on another column, such as a mask.
    name = PurePath(row["id"])
    if not name.is_absolute() and ".." not in name.parts:
        yield str(root / name)
