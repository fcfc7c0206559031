"""Encodes records as Arrow. Each is checked on arrival, and the arrays are built once for a row group."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from vlmtap.errors import BadRequestError, CaptureError, TooLargeError
from vlmtap.store.format.manifest import Manifest
from vlmtap.store.format.packing import is_packed, pack
from vlmtap.store.format.schema import plain_fields, shard_schema
from vlmtap.types.record import Column, Record

if TYPE_CHECKING:
    import torch

_MAX_VALUE_BYTES = 2**31 - 2**26  # a Parquet page holds under 2 GiB, the value's neighbours included


class _Row(NamedTuple):
    plain: pa.StructArray
    taps: list[np.ndarray | None]
    """An array for each tap field, in the schema's order. Most share the record's memory."""


class PendingRows:
    """Collects the records of one Parquet row group."""

    def __init__(self, manifest: Manifest) -> None:
        self.nbytes = 0
        self._columns = manifest.columns
        self._schema = shard_schema(manifest)
        self._meta_names = set(manifest.meta_columns)
        self._plain_type = pa.struct([f for f in self._schema if f.name in (*plain_fields(manifest), "meta")])
        self._tap_fields = [f for f in self._schema if f.name not in self._plain_type.names]
        self._rows: list[_Row] = []

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, record: Record) -> None:
        """Adds a record. One that does not fit the schema raises a RequestError, and is left out."""
        row = _Row(self._plain(record), [cell for one in self._columns for cell in _cells(record, one)])
        self._rows.append(row)
        self.nbytes += row.plain.get_total_buffer_size() + sum(x.nbytes for x in row.taps if x is not None)

    def clear(self) -> None:
        self._rows, self.nbytes = [], 0

    def table(self) -> pa.Table:
        plain = pa.concat_arrays([row.plain for row in self._rows])
        arrays = dict(zip(self._plain_type.names, plain.flatten(), strict=True))
        for number, field in enumerate(self._tap_fields):
            arrays[field.name] = tap_array(field.type, [row.taps[number] for row in self._rows])
        return pa.table(arrays, self._schema)

    def _plain(self, record: Record) -> pa.StructArray:
        if unknown := record.meta.keys() - self._meta_names:
            raise BadRequestError(f"the store has no place for the corpus column {min(unknown)!r}")
        try:
            plain = pa.array([vars(record)], self._plain_type)
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise BadRequestError(
                f"the id or corpus columns of {record.id!r} cannot be stored: {error}"
            ) from None
        if record.meta and _loses_a_fraction(record.meta, plain.field("meta")[0].as_py()):
            raise BadRequestError(f"{record.id!r} has a fraction in a corpus column of whole numbers")
        return plain


def _loses_a_fraction(given: Any, stored: Any) -> bool:
    """Whether a float was stored as another whole number, which pyarrow does silently."""
    if isinstance(given, dict) and isinstance(stored, dict):
        return any(_loses_a_fraction(value, stored.get(key)) for key, value in given.items())
    if isinstance(given, list) and isinstance(stored, list):
        return any(map(_loses_a_fraction, given, stored))
    return isinstance(given, float) and isinstance(stored, int) and given != stored


def _cells(record: Record, column: Column) -> list[np.ndarray | None]:
    name = column.name
    if name not in record.features:
        raise CaptureError(f"the record of {record.id!r} lacks {name}")
    values, positions = record.features[name], record.positions.get(name)
    if values is None and column.one_row:
        return [None] * (1 + column.has_indices)

    rows = () if column.one_row else (0 if positions is None else len(positions),)
    features = _checked(values, name, (*rows, column.width), column.dtype)
    stored = pack(features, column) if is_packed(column) else features
    cells: list[np.ndarray | None] = [stored]
    if not column.one_row:
        if stored.nbytes > _MAX_VALUE_BYTES:
            raise TooLargeError(f"{name} is past Parquet's 2 GB for one value; select fewer rows")
        cells.append(_checked(positions, f"the positions of {name}", rows, "int32"))
        cells.append(_checked(record.patches.get(name), f"the patches of {name}", (*rows, 4), "int32"))
    if column.has_indices:
        cells.append(_checked(record.indices.get(name), f"the indices of {name}", features.shape, "int32"))
    return cells


def _checked(tensor: "torch.Tensor | None", name: str, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    import torch

    if tensor is None or tensor.shape != shape or tensor.dtype != getattr(torch, dtype):
        found = "nothing" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
        raise CaptureError(f"{name}: expected {dtype} {list(shape)}, got {found}")
    return (tensor.view(torch.int16) if dtype == "bfloat16" else tensor).numpy()


def tap_array(kind: pa.DataType, cells: Sequence[Any]) -> pa.Array | pa.ChunkedArray:
    """Builds one of a tap's Arrow columns from a NumPy array for each record. None becomes null.

    A cell is `[width]` for a fixed-size list, and `[rows]` or `[rows, width]` for a list or for bytes.
    """
    if pa.types.is_large_binary(kind):
        return pa.chunked_array(map(_blob, cells), kind)
    missing = pa.array([cell is None for cell in cells], pa.bool_())
    if pa.types.is_fixed_size_list(kind):
        blank = np.zeros(kind.list_size, kind.value_type.to_pandas_dtype())
        values = np.concatenate([blank if cell is None else cell for cell in cells], dtype=blank.dtype)
        return pa.FixedSizeListArray.from_arrays(values, type=kind, mask=missing)
    if not (present := [cell for cell in cells if cell is not None]):
        return pa.nulls(len(cells), kind)
    values = np.concatenate(present)
    offsets = np.cumsum([0, *(0 if cell is None else len(cell) for cell in cells)], dtype=np.int32)
    if values.ndim == 2:
        values = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
    return pa.ListArray.from_arrays(offsets, values, mask=missing).cast(kind)


def _blob(values: np.ndarray | None) -> pa.Array:
    if values is None:
        return pa.nulls(1, pa.large_binary())
    offsets = pa.py_buffer(np.array([0, values.nbytes], np.int64))
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(values.ravel())])
