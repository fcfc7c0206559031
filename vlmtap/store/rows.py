"""A shard's schema, and its rows as records."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from vlmtap.record import Column, Record
from vlmtap.store.manifest import Manifest

_INTEGERS = pa.list_(pa.int32())
PLAIN_FIELDS = {
    "id": pa.string(),
    "prompt_token_ids": _INTEGERS,
    "output_token_ids": _INTEGERS,
    "output_text": pa.string(),
}


def shard_schema(manifest: Manifest) -> pa.Schema:
    fields = [*PLAIN_FIELDS.items(), *(field for column in manifest.columns for field in tap_fields(column))]
    if manifest.meta_type is not None:
        fields.append(pa.field("meta", manifest.meta_type))
    return pa.schema(fields)


def tap_fields(column: Column) -> list[pa.Field]:
    """The tap's own field, then its companions."""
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
    """Records that own their memory."""
    columns = {column.name: column for column in manifest.columns}
    for index in range(len(table)):
        row: dict[str, Any] = {name: table[name][index] for name in table.column_names}
        record = Record(
            **{name: row[name].as_py() for name in PLAIN_FIELDS},
            columns=columns,
            features={},
            positions={},
            patches={},
            meta=row["meta"].as_py() if "meta" in row else {},
        )
        for column in manifest.columns:
            _decode_tap(row, column, record)
        yield record


def _decode_tap(row: dict[str, Any], column: Column, record: Record) -> None:
    import torch

    def tensor(field: str) -> torch.Tensor:
        values = row[field].values
        if not pa.types.is_fixed_size_list(values.type):
            return torch.from_numpy(values.to_numpy(zero_copy_only=False, writable=True))
        flat = values.flatten().to_numpy(zero_copy_only=False, writable=True)
        return torch.from_numpy(flat).view(-1, values.type.list_size)

    name = column.name
    if column.one_row:
        record.features[name] = tensor(name) if row[name].is_valid else None
    else:
        data, dtype = bytearray(row[name].as_buffer()), getattr(torch, column.dtype)
        values = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        record.features[name] = values.view(-1, column.width)
        record.positions[name] = tensor(f"_positions_{name}")
        record.patches[name] = tensor(f"_patches_{name}")
    if column.has_indices and row[name].is_valid:
        record.indices[name] = tensor(f"_indices_{name}")
