"""Converts the plain rows of an Arrow table a column at a time, which is many times faster than row by row.

A row is plain if the rules in `content.py` and `ids.py` would pass its cells on as they are: an ordinary path
or URL, and text without marks. Every other row is left to those rules.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vlmtap.corpus.columns.ids import text_suffixes
from vlmtap.corpus.columns.roles import Columns
from vlmtap.corpus.redaction import may_contain, redacted_array
from vlmtap.corpus.rows.layout import CorpusLayout, Origin
from vlmtap.corpus.schema import ROW_SCHEMA, unicode_text
from vlmtap.io.locations import resolve

RowNumbers = Sequence[int] | np.ndarray
"""Each row's line number, or its number among its file's rows."""

# A file's or a folder's name that starts with no dot, bracket, space or control code.
_NAME = r"[^/\\:.\[\p{Z}\p{Cc}][^/\\:]*"
_PLAIN_PATH = rf"^(/?({_NAME}/)*{_NAME}\.[[:alnum:]]+|https?://[!-\[\]-~]+)$"


def plain_rows(
    table: pa.Table, numbers: RowNumbers, layout: CorpusLayout, origin: Origin, ids_only: bool
) -> tuple[pa.Table, np.ndarray] | None:
    """Convert every row as if it were plain, and return the result with a mask of those that are.

    Return None if the columns rule out plain rows.
    """
    columns = layout.columns
    if not (_has_only_plain_parts(columns) or (ids_only and (columns.id or layout.is_numbered(origin)))):
        return None
    cells = {
        name: _strings(table, name) for name in (layout.id_columns(origin) if ids_only else columns.read)
    }
    if any(column is None for column in cells.values()):
        return None

    checks = [pa.repeat(True, len(table))]
    paths = cells.get(columns.images[0]) if columns.images else None
    if paths is not None:
        checks.append(pc.match_substring_regex(paths, _PLAIN_PATH))
        if may_contain(paths, "#"):
            checks.append(pc.invert(pc.match_substring(paths, "#page=", ignore_case=True)))
    if columns.id:
        ids = redacted_array(cells[columns.id])
        checks.append(pc.not_equal(ids, ""))
    elif layout.is_numbered(origin):
        ids = _joined(unicode_text(f"{origin.name}:"), pa.array(np.asarray(numbers)).cast(pa.string()))
    else:
        ids = pa.repeat("", len(table)) if paths is None else redacted_array(paths)
        if columns.texts:
            if any(pa.types.is_integer(table[name].type) for name in columns.texts):
                return None  # The digest of a number is not that of its text.
            ids = _joined(ids, text_suffixes([cells[name] for name in columns.texts]))
            checks += [pc.not_equal(cells[name], "") for name in columns.texts]
        checks.append(pc.not_equal(ids, ""))

    rows = {"id": ids}
    if not ids_only:
        if paths is None and not columns.prompt:
            return None
        rows["images"] = _images(paths, len(table), layout.root(origin))
        for role, name in (("prompt", columns.prompt), ("answer", columns.answer)):
            if name:
                rows[role] = cells[name]
                checks += _text_checks(cells[name])
        checks += [table[name].is_null() for name in layout.watched if name in table.column_names]
    schema = pa.schema([ROW_SCHEMA.field("id")]) if ids_only else ROW_SCHEMA
    arrays = [
        rows[field.name].cast(field.type) if field.name in rows else pa.nulls(len(table), field.type)
        for field in schema
    ]
    is_plain = reduce(pc.and_, checks).fill_null(False).to_numpy(zero_copy_only=False)
    return pa.Table.from_arrays(arrays, schema=schema), is_plain


def _has_only_plain_parts(columns: Columns) -> bool:
    """Whether a request is made of at most one image, one prompt and one answer, each from its own cell."""
    others = (columns.embeddings, columns.messages, columns.system, columns.history)
    templates = (columns.image_template, columns.prompt_template)
    return len(columns.images) <= 1 and not (columns.are_videos or any(others) or any(templates))


def _strings(table: pa.Table, name: str) -> pa.Array | None:
    if name not in table.column_names:
        return None
    kind = table.schema.field(name).type
    is_text = kind in (pa.string(), pa.large_string()) and table[name].nbytes < 1 << 27
    return table[name].cast(pa.string()).combine_chunks() if is_text or pa.types.is_integer(kind) else None


def _text_checks(texts: pa.Array) -> list[pa.Array]:
    checks = [pc.not_equal(texts, ""), pc.invert(pc.utf8_is_space(texts))]
    if may_contain(texts, "<"):
        checks.append(pc.equal(pc.count_substring(texts, "<"), pc.count_substring(texts, "<image>")))
    return checks


def _images(paths: pa.Array | None, count: int, root: str) -> pa.Array:
    list_type = ROW_SCHEMA.field("images").type
    if paths is None:
        return pa.repeat(pa.scalar([], list_type), count)
    folder = resolve(root, "x").removesuffix("x").encode(errors="surrogateescape")
    is_whole = pc.starts_with(paths, "/")
    if may_contain(paths, ":"):
        is_whole = pc.or_(is_whole, pc.match_substring(paths, ":"))
    locations = paths.cast(pa.binary())
    joined = pc.binary_join_element_wise(pa.scalar(folder), locations, pa.scalar(b""))
    locations = pc.if_else(is_whole, locations, joined) if is_whole.true_count else joined
    fields = list(list_type.value_type)
    children = [locations if field.name == "location" else pa.nulls(count, field.type) for field in fields]
    blobs = pa.StructArray.from_arrays(children, fields=fields)
    return pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32), blobs, list_type)


def _joined(first: pa.Array | str, second: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(first, second, "")
