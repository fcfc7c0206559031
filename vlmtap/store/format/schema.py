"""The Arrow schema of a shard, and the decoding of its rows into records."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vlmtap.store.format.manifest import VIDEO, Manifest
from vlmtap.store.format.packing import is_packed, row_dtype, stored_dtype, unpack
from vlmtap.types.record import Column, Record

if TYPE_CHECKING:
    import torch

_INTEGERS = pa.list_(pa.int32())
PLAIN_FIELDS = {
    "id": pa.string(),
    "prompt_token_ids": _INTEGERS,
    "output_token_ids": _INTEGERS,
    "output_text": pa.string(),
}
FRAME_TIMES = pa.field("frame_times", pa.list_(pa.float64()))


def plain_fields(manifest: Manifest) -> dict[str, pa.DataType]:
    """Return the fields that map directly to a `Record` attribute of the same name."""
    return PLAIN_FIELDS | ({FRAME_TIMES.name: FRAME_TIMES.type} if VIDEO in manifest.settings else {})


def shard_schema(manifest: Manifest) -> pa.Schema:
    fields = [
        *plain_fields(manifest).items(),
        *(field for column in manifest.columns for field in tap_fields(column)),
    ]
    if manifest.meta_type is not None:
        fields.append(pa.field("meta", manifest.meta_type))
    return pa.schema(fields)


def tap_fields(column: Column) -> list[pa.Field]:
    """Return a tap's fields: its values, then the positions, patches and indices that it has."""
    fields = [_values_field(column, stored_dtype(column))]
    indices = pa.list_(pa.int32(), column.width)
    if not column.one_row:
        indices = pa.list_(indices)
        fields += [
            pa.field(f"_positions_{column.name}", _INTEGERS),
            pa.field(f"_patches_{column.name}", pa.list_(pa.list_(pa.int32(), 4))),
        ]
    if column.has_indices:
        fields.append(pa.field(f"_indices_{column.name}", indices, metadata={"tap": column.tap}))
    return fields


def _values_field(column: Column, dtype: str) -> pa.Field:
    # Parquet would store each number of a list of int8 in four bytes, so packed vectors are binary.
    number = {"float32": pa.float32(), "float16": pa.float16()}.get(dtype) if column.one_row else None
    kind = pa.large_binary() if number is None else pa.list_(number, column.width)
    return pa.field(
        column.name, kind, metadata={"tap": column.tap, "dtype": dtype, "width": str(column.width)}
    )


def unpacked(table: pa.Table, columns: Iterable[Column]) -> pa.Table:
    """Replace each packed column of `table` by its floats, in the type that a float32 tap would have."""
    for column in columns:
        if is_packed(column) and column.name in table.column_names:
            field, cells = _values_field(column, column.dtype), table[column.name].combine_chunks()
            sizes = pc.binary_length(cells).fill_null(0).to_numpy()
            values = unpack(b"".join(cells.drop_null().to_pylist()), column)
            floats = _float_cells(values, sizes // row_dtype(column).itemsize, cells.is_null(), field.type)
            table = table.set_column(table.column_names.index(column.name), field, floats)
    return table


def _float_cells(values: np.ndarray, counts: np.ndarray, missing: pa.Array, kind: pa.DataType) -> pa.Array:
    """Split `[rows, width]` floats into cells of `counts` rows."""
    if pa.types.is_fixed_size_list(kind):
        vectors = np.zeros((len(counts), kind.list_size), values.dtype)
        vectors[counts > 0] = values
        return pa.FixedSizeListArray.from_arrays(vectors.ravel(), type=kind, mask=missing)
    cells = [cell.tobytes() for cell in np.split(values, counts.cumsum())[:-1]]
    return pc.if_else(missing, None, pa.array(cells, kind))


def decode(table: pa.Table, manifest: Manifest) -> Iterator[Record]:
    """Yield a record for each row. Its tensors are copies, so they do not keep the table alive."""
    for row in range(len(table)):
        record = Record(
            **{name: table[name][row].as_py() for name in plain_fields(manifest)},
            columns={},
            features={},
            positions={},
            patches={},
            meta=table["meta"][row].as_py() if manifest.meta_type is not None else {},
        )
        add_taps(record, table, row, manifest.columns)
        yield record


def add_taps(record: Record, table: pa.Table, row: int, columns: Sequence[Column]) -> None:
    record.columns = {**record.columns, **{column.name: column for column in columns}}
    for column in columns:
        record.features[column.name] = None
        for part, tensor in decode_tap(table, row, column).items():
            getattr(record, part)[column.name] = tensor


def decode_tap(table: pa.Table, row: int, column: Column) -> "dict[str, torch.Tensor]":
    """Decode one tap of one row into tensors, keyed by `Record` attribute, such as `features`.

    The result is empty if a `[width]` tap selected nothing.
    """
    import torch

    def tensor(values: pa.Array) -> torch.Tensor:
        if pa.types.is_fixed_size_list(values.type):
            return tensor(values.flatten()).view(-1, values.type.list_size)
        return torch.from_numpy(values.to_numpy(zero_copy_only=False, writable=True))

    cell = table[column.name][row]
    if column.one_row and not cell.is_valid:
        return {}
    if pa.types.is_large_binary(cell.type):
        rows = torch.from_numpy(unpack(bytearray(cell.as_buffer()), column)).view(
            getattr(torch, column.dtype)
        )
        features = rows[0] if column.one_row else rows
    else:
        features = tensor(cell.values)
    parts = ["positions", "patches"] * (not column.one_row) + ["indices"] * column.has_indices
    return {"features": features} | {
        part: tensor(table[f"_{part}_{column.name}"][row].values) for part in parts
    }
