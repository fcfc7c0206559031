"""Reads and converts Arrow data: Parquet files, a vlmtap store, or a user's Dataset."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vlmtap.corpus.file_types import open_corpus_file
from vlmtap.corpus.readers import stored_features
from vlmtap.corpus.redaction import redacted_array
from vlmtap.corpus.rows import meta
from vlmtap.corpus.rows.layout import CorpusLayout, Origin
from vlmtap.corpus.rows.vectorized import RowNumbers, plain_rows
from vlmtap.corpus.schema import BLOCK_BYTES, BLOCK_ROWS, DamagedFileError, Entry

SAMPLE_ROWS = 32
STATUS = "status"

_DOWNLOAD_COLUMNS = {"key", STATUS, "error_message"}
_DOWNLOAD_FORMATS = ("jpg", "png", "webp")


def downloaded_column(names: Iterable[str]) -> str | None:
    """The column of images, if img2dataset wrote these columns."""
    found = set(names)
    return next((name for name in _DOWNLOAD_FORMATS if found >= {name, *_DOWNLOAD_COLUMNS}), None)


def sample_parquet(location: str) -> pa.Table:
    with _open_parquet(location) as file:
        batch = next(file.iter_batches(min(SAMPLE_ROWS, _rows_per_block(file))), None)
        return stored_features.as_corpus(pa.table(batch) if batch else file.schema_arrow.empty_table())


def read_parquet(origin: Origin, layout: CorpusLayout, ids_only: bool) -> Iterator[pa.Table]:
    with _open_parquet(origin.location) as file:
        names = file.schema_arrow.names
        if ids_only:
            names = [name for name in names if name in columns_for_ids(layout, origin)]
        elif stored_features.is_store(file.schema_arrow):
            names = stored_features.needed_columns(file.schema_arrow, layout.columns.embeddings)
        first = 1
        for batch in file.iter_batches(BLOCK_ROWS if ids_only else _rows_per_block(file), columns=names):
            yield convert_table(pa.table(batch), layout, origin, ids_only, first)
            first += len(batch)


def convert_table(
    table: pa.Table, layout: CorpusLayout, origin: Origin, ids_only: bool, first: int = 1
) -> pa.Table:
    """Convert a table to the row schema, or to ids only. `first` is the number of its first row."""
    numbers = range(first, first + len(table))
    if ids_only:
        rows = _convert(table, numbers, layout, origin, ids_only, None)
    else:
        rows = _convert_with_meta(stored_features.as_corpus(table), numbers, layout, origin)
    if layout.skips_undownloaded and STATUS in table.column_names:
        return rows.filter(pc.equal(table[STATUS].cast(pa.string()), "success").fill_null(True))
    return rows


def convert_text(
    table: pa.Table, numbers: RowNumbers, layout: CorpusLayout, origin: Origin, ids_only: bool
) -> pa.Table:
    """Like `convert_table`, for rows that Arrow parsed from CSV or JSON. `numbers` are their lines."""
    if ids_only:
        return _convert(table, numbers, layout, origin, ids_only, None)
    filled = [name for name in table.column_names if table[name].null_count < len(table)]
    kinds = {field.name: field.type for field in layout.meta_type or ()}
    stored_as = {name: kinds.get(name) for name in filled if name in kinds or name not in layout.columns.read}
    if any(table[name].type != kind for name, kind in stored_as.items()):
        return layout.rows(_entries(table, filled, numbers), origin)  # It handles mismatched types.
    own = layout.meta_type and meta.from_table(table.select(filled), layout.meta_type)
    return _convert(table, numbers, layout, origin, ids_only, own)


def columns_for_ids(layout: CorpusLayout, origin: Origin) -> list[str]:
    return [*layout.id_columns(origin), *([STATUS] if layout.skips_undownloaded else [])]


def _convert_with_meta(
    table: pa.Table, numbers: RowNumbers, layout: CorpusLayout, origin: Origin
) -> pa.Table:
    try:
        own = None if layout.meta_type is None else meta.from_table(table, layout.meta_type)
    except pa.ArrowException as error:
        cause = f"the columns of {origin.name or 'this block'} differ in type from the first rows': {error}"
        entries = [entry._replace(error=cause) for entry in _entries(table, layout.columns.read, numbers)]
        return layout.rows(entries, origin, pa.nulls(len(table), layout.meta_type))
    return _convert(table, numbers, layout, origin, False, own)


def _convert(
    table: pa.Table,
    numbers: RowNumbers,
    layout: CorpusLayout,
    origin: Origin,
    ids_only: bool,
    own: pa.Array | None,
) -> pa.Table:
    """Convert plain rows with vectorised kernels, and the others one by one."""
    names = layout.id_columns(origin) if ids_only else [*layout.columns.read, *layout.watched]

    def one_by_one(some: pa.Table, their_numbers: RowNumbers, their_meta: pa.Array | None) -> pa.Table:
        entries = _entries(some, names, their_numbers)
        return layout.ids(entries, origin) if ids_only else layout.rows(entries, origin, their_meta)

    converted = plain_rows(table, numbers, layout, origin, ids_only) if len(table) else None
    if converted is None:
        return one_by_one(table, numbers, own)
    rows, is_plain = converted
    if len(others := np.flatnonzero(~is_plain)):
        cells = table.select([name for name in names if name in table.column_names]).take(others)
        redone = one_by_one(cells, [numbers[row] for row in others], own and pa.nulls(len(others), own.type))
        order = np.arange(len(rows))
        order[others] = len(rows) + np.arange(len(others))
        rows = pa.concat_tables([rows, redone.select(rows.column_names)]).take(order)
    return rows if own is None else rows.append_column("meta", redacted_array(own))


def column_values(table: pa.Table, name: str) -> list[Any]:
    """A column as Python values, with tensors as numpy arrays."""
    column = table[name]
    if stored_features.holds_features(table.schema.field(name)):
        return stored_features.feature_cells(table, name)
    if isinstance(column.type, pa.FixedShapeTensorType):
        return [cell.to_numpy() if cell.is_valid else None for cell in column]
    if _is_matrix(column.type):
        return [_matrix(cell) for cell in column]
    return column.to_pylist()


def _is_matrix(kind: Any) -> bool:
    def is_list(kind: pa.DataType) -> bool:
        return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)

    return is_list(kind) and is_list(kind.value_type) and pa.types.is_floating(kind.value_type.value_type)


def _matrix(cell: Any) -> Any:
    """Convert a list of lists of floats to a NumPy array, to avoid millions of Python objects.

    A cell that is ragged or has nulls stays a list.
    """
    if cell.is_valid and len(widths := cell.values.value_lengths().unique()) == 1:
        flat = cell.values.flatten()
        if widths[0].is_valid and not flat.null_count:
            return np.asarray(flat).reshape(len(cell.values), widths[0].as_py())
    return cell.as_py()


def _entries(table: pa.Table, names: Sequence[str], numbers: RowNumbers) -> list[Entry]:
    columns = {name: column_values(table, name) for name in names if name in table.column_names}
    return [
        Entry(int(number), {name: values[row] for name, values in columns.items()})
        for row, number in enumerate(numbers)
    ]


def _rows_per_block(file: pq.ParquetFile) -> int:
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=1)
    return max(1, min(BLOCK_ROWS, BLOCK_BYTES // max(row_bytes, 1)))


@contextmanager
def _open_parquet(location: str) -> Iterator[pq.ParquetFile]:
    with open_corpus_file(location) as file:
        try:
            yield pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        except (pa.ArrowInvalid, OSError) as error:
            reason = " ".join(str(error).split())
            raise DamagedFileError(f"{location} is damaged or not Parquet: {reason}") from None
