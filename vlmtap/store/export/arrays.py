"""Streams one column into a `.npy` or safetensors file, with its ids in a Parquet file beside it."""

import io
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vlmtap.errors import UsageError
from vlmtap.store.backends.folder import explain_os_errors
from vlmtap.store.format.packing import CARRIERS, widen_bfloat16
from vlmtap.store.format.token_row_group import Rows
from vlmtap.store.read.scan import ColumnScan
from vlmtap.types.record import Column
from vlmtap.types.settings import DType

_SAFETENSORS_DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_VECTOR_LABELS = pa.schema({"id": pa.string()})
_TOKEN_LABELS = pa.schema({"id": pa.string(), "position": pa.int32(), "is_image": pa.bool_()})
_LABELS_PER_GROUP = 1 << 16


@dataclass(frozen=True)
class Export:
    rows: int
    requests: int
    """The number of ids that have at least one row."""
    dtype: DType
    ids_path: Path


def export_column(store_url: str, scan: ColumnScan, path: Path) -> Export:
    """Export a column in the format of `path`'s suffix. The file appears whole, and overwrites nothing."""
    ids_path = path.with_name(f"{path.name}.ids.parquet")
    if path.suffix not in _HEADERS:
        raise UsageError(f"cannot tell the format of {path}; end its name with {' or '.join(_HEADERS)}")
    for destination in (path, ids_path):
        check_destination(store_url, destination)
    # .npy has no bfloat16, and float32 holds every bfloat16 exactly.
    dtype = "float32" if (path.suffix, scan.column.dtype) == (".npy", "bfloat16") else scan.column.dtype
    with explain_os_errors("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".vlmtap-", dir=path.parent) as folder:
            draft, ids_draft = Path(folder, path.name), Path(folder, ids_path.name)
            rows, requests = _write(scan, dtype, draft, ids_draft)
            ids_draft.rename(ids_path)
            draft.rename(path)
    return Export(rows, requests, dtype, ids_path)


def check_destination(store_url: str, path: Path) -> None:
    if path.resolve().is_relative_to(Path(store_url).resolve()):
        raise UsageError(
            f"{path} is inside the store, where Parquet readers would trip on it; put it elsewhere"
        )
    if path.exists():
        raise UsageError(f"{path} exists; delete it, or choose another name")


def _write(scan: ColumnScan, dtype: DType, path: Path, ids_path: Path) -> tuple[int, int]:
    header, column = _HEADERS[path.suffix], scan.column
    schema = _VECTOR_LABELS if column.one_row else _TOKEN_LABELS
    if column.has_indices:
        schema = schema.append(pa.field("indices", pa.list_(pa.int32(), column.width)))
    rows = requests = 0
    labels = schema.empty_table()
    with path.open("wb") as file, pq.ParquetWriter(ids_path, schema, compression="zstd") as ids_file:
        file.write(header(column, dtype, 0))
        for piece in scan:
            features = piece.pop("features")
            file.write((features if dtype == column.dtype else widen_bfloat16(features)).data)
            rows, requests = rows + len(features), requests + len(set(piece["ids"]))
            labels = pa.concat_tables([labels, _labels(piece, schema)])
            # The writer keeps every row group's metadata, so the groups must not be small.
            if len(labels) >= _LABELS_PER_GROUP:
                ids_file.write_table(labels)
                labels = schema.empty_table()
        ids_file.write_table(labels)
        file.seek(0)
        file.write(header(column, dtype, rows))
    return rows, requests


def _labels(piece: Rows, schema: pa.Schema) -> pa.Table:
    arrays = [piece[key] for key in ("ids", "positions", "is_image") if key in piece]
    if (indices := piece.get("indices")) is not None:
        arrays.append(pa.FixedSizeListArray.from_arrays(indices.ravel(), indices.shape[1]))
    return pa.table(arrays, schema=schema)


def _npy_header(column: Column, dtype: DType, rows: int) -> bytes:
    """Return a `.npy` header. NumPy pads it so that its length does not depend on `rows`."""
    header = io.BytesIO()
    about = {"descr": CARRIERS[dtype].str, "fortran_order": False, "shape": (rows, column.width)}
    np.lib.format.write_array_header_1_0(header, about)
    return header.getvalue()


def _safetensors_header(column: Column, dtype: DType, rows: int) -> bytes:
    """Return a safetensors header whose length does not depend on `rows`.

    It is written here because the safetensors library can save only tensors that are in memory.
    """

    def describe(count: int) -> bytes:
        size = count * column.width * CARRIERS[dtype].itemsize
        tensor = {
            "dtype": _SAFETENSORS_DTYPES[dtype],
            "shape": [count, column.width],
            "data_offsets": [0, size],
        }
        return json.dumps({"__metadata__": {"tap": column.tap}, column.name: tensor}).encode()

    length = -(-len(describe(2**64)) // 8) * 8
    return length.to_bytes(8, "little") + describe(rows).ljust(length)


_HEADERS = {".npy": _npy_header, ".safetensors": _safetensors_header}
