"""Exports one column as a LanceDB table, with LanceDB's own vector index."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vlmtap.errors import UsageError
from vlmtap.store.backends.folder import explain_os_errors
from vlmtap.store.export.arrays import check_destination
from vlmtap.store.format.packing import as_float32
from vlmtap.store.read.scan import ColumnScan
from vlmtap.store.read.store import Store

VECTOR = "vector"


@dataclass(frozen=True)
class LanceExport:
    table: str
    rows: int


def export_lancedb(store: Store, scan: ColumnScan, path: Path) -> LanceExport:
    """Write a database with one table, named after the column. It appears whole, and overwrites nothing.

    The table has `id`, `vector` and the corpus's own columns. Token vectors become a multivector.
    """
    try:
        import lancedb
        from lancedb.index import IvfSq
    except ModuleNotFoundError as error:
        raise UsageError(f"this export needs {error.name}; install vlmtap's extra `lancedb`") from None
    column = scan.column
    if column.has_indices:
        raise UsageError(f"the vectors of {column.tap} are sparse, and LanceDB's index takes dense ones")
    check_destination(store.url, path)
    labels = store.table([])
    labels = labels.rename_columns([_label_name(name) for name in labels.column_names])
    vector = pa.list_(pa.float32(), column.width)
    schema = labels.schema.insert(1, pa.field(VECTOR, vector if column.one_row else pa.list_(vector)))
    with explain_os_errors("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".vlmtap-", dir=path.parent.absolute()) as folder:
            draft, errors = Path(folder, "draft"), list[Exception]()
            batches = _noting_errors(_batches(scan, labels, schema), errors)
            table = lancedb.connect(draft).create_table(
                column.name, pa.RecordBatchReader.from_batches(schema, batches), schema=schema
            )
            if errors:
                raise errors[0]
            if not (rows := table.count_rows()):
                raise UsageError(f"no row of {store.url} has a value in {column.name}; export another column")
            table.create_index(VECTOR, config=IvfSq(distance_type="cosine"))
            draft.rename(path)
    return LanceExport(column.name, rows)


def _label_name(name: str) -> str:
    """LanceDB allows no dot in a column's name."""
    return f"meta_{name}" if name == VECTOR else name.replace(".", "_")


def _noting_errors(batches: Iterator[pa.RecordBatch], errors: list[Exception]) -> Iterator[pa.RecordBatch]:
    """End at an error and note it, since LanceDB would replace it with one that lacks its type."""
    try:
        yield from batches
    except Exception as error:
        errors.append(error)


def _batches(scan: ColumnScan, labels: pa.Table, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    places = {row_id: place for place, row_id in enumerate(labels["id"].to_pylist())}
    labels = labels.combine_chunks()
    for piece in scan:  # A piece holds all of the rows of each of its ids.
        if not len(ids := piece["ids"]):
            continue
        values = as_float32(piece["features"], scan.column)
        vectors = pa.FixedSizeListArray.from_arrays(values.ravel(), scan.column.width)
        starts = np.flatnonzero(np.append(True, ids[1:] != ids[:-1]))
        if not scan.column.one_row:
            vectors = pa.ListArray.from_arrays(np.append(starts, len(ids)).astype(np.int32), vectors)
        own = pc.take(labels, pa.array([places[row_id] for row_id in ids[starts]]))
        yield from own.add_column(1, schema.field(VECTOR), vectors).to_batches()
