"""The Arrow schema of a shard, and the decoding of its rows into records."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from vlmtap.store.format.manifest import VIDEO, Manifest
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
    about = {"tap": column.tap, "dtype": column.dtype, "width": str(column.width)}
    indices = pa.list_(pa.int32(), column.width)
    if column.one_row:
        fields = [pa.field(column.name, pa.list_(pa.float32(), column.width), metadata=about)]
    else:
        indices = pa.list_(indices)
        fields = [
            pa.field(column.name, pa.large_binary(), metadata=about),
            pa.field(f"_positions_{column.name}", _INTEGERS),
            pa.field(f"_patches_{column.name}", pa.list_(pa.list_(pa.int32(), 4))),
        ]
    if column.has_indices:
        fields.append(pa.field(f"_indices_{column.name}", indices, metadata={"tap": column.tap}))
    return fields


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
    if not column.one_row:
        data, dtype = bytearray(cell.as_buffer()), getattr(torch, column.dtype)
        values = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        features = values.view(-1, column.width)
    elif cell.is_valid:
        features = tensor(cell.values)
    else:
        return {}
    parts = ["positions", "patches"] * (not column.one_row) + ["indices"] * column.has_indices
    return {"features": features} | {
        part: tensor(table[f"_{part}_{column.name}"][row].values) for part in parts
    }
