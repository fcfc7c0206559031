"""Records to Arrow rows and back."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from vlmtap.errors import BadRequestError, CaptureError, TooLargeError
from vlmtap.record import Column, Record
from vlmtap.store.manifest import Manifest

if TYPE_CHECKING:
    import torch

_INTEGERS = pa.list_(pa.int32())
_MAX_VALUE_BYTES = 2**31 - 2**26  # a Parquet page holds under 2 GiB, the value's neighbours included


def shard_schema(manifest: Manifest) -> pa.Schema:
    fields = [
        pa.field("id", pa.string()),
        pa.field("prompt_token_ids", _INTEGERS),
        pa.field("output_token_ids", _INTEGERS),
        pa.field("output_text", pa.string()),
    ]
    for column in manifest.columns:
        about = {"tap": column.tap, "dtype": column.dtype, "width": str(column.width)}
        if column.one_row:
            fields.append(pa.field(column.name, pa.list_(pa.float32(), column.width), metadata=about))
        else:
            fields += [
                pa.field(column.name, pa.large_binary(), metadata=about),
                pa.field(f"_positions_{column.name}", _INTEGERS),
                pa.field(f"_patches_{column.name}", pa.list_(pa.list_(pa.int32(), 4))),
            ]
    if manifest.meta_type is not None:
        fields.append(pa.field("meta", manifest.meta_type))
    return pa.schema(fields)


def encode(record: Record, manifest: Manifest, schema: pa.Schema) -> pa.RecordBatch:
    """One row, sharing the record's memory. A record that does not fit raises a RequestError."""
    if unknown := record.meta.keys() - set(manifest.meta_type.names if manifest.meta_type else ()):
        raise BadRequestError(f"the store has no place for the corpus column {min(unknown)!r}")
    try:
        arrays = [
            pa.array([record.id], pa.string()),
            pa.array([record.prompt_token_ids], _INTEGERS),
            pa.array([record.output_token_ids], _INTEGERS),
            pa.array([record.output_text], pa.string()),
        ]
        meta = [] if manifest.meta_type is None else [pa.array([record.meta], manifest.meta_type)]
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise BadRequestError(
            f"the id or corpus columns of {record.id!r} cannot be stored: {error}"
        ) from None
    if meta and _loses_a_fraction(record.meta, meta[0][0].as_py()):
        raise BadRequestError(f"{record.id!r} has a fraction in a corpus column of whole numbers")
    for column in manifest.columns:
        arrays += _encode_tap(record, column)
    return pa.RecordBatch.from_arrays(arrays + meta, schema=schema)


def _loses_a_fraction(given: Any, stored: Any) -> bool:
    """pyarrow turns 1.5 into 1 without a word."""
    if isinstance(given, dict) and isinstance(stored, dict):
        return any(_loses_a_fraction(value, stored.get(key)) for key, value in given.items())
    if isinstance(given, list) and isinstance(stored, list):
        return any(map(_loses_a_fraction, given, stored))
    return isinstance(given, float) and isinstance(stored, int) and given != stored


def _encode_tap(record: Record, column: Column) -> list[pa.Array]:
    import torch

    if column.name not in record.features:
        raise CaptureError(f"the record of {record.id!r} lacks {column.name}")
    values = record.features[column.name]
    if values is None and column.one_row:
        return [pa.nulls(1, pa.list_(pa.float32(), column.width))]

    positions, patches = record.positions.get(column.name), record.patches.get(column.name)
    rows = () if column.one_row else (0 if positions is None else len(positions),)
    values = _checked(values, column.name, (*rows, column.width), column.dtype)
    if column.one_row:
        return [pa.FixedSizeListArray.from_arrays(values.numpy(), column.width)]

    if values.nbytes > _MAX_VALUE_BYTES:
        raise TooLargeError(f"{column.name} is past Parquet's 2 GB for one value; select fewer rows")
    positions = _checked(positions, f"the positions of {column.name}", rows, "int32")
    patches = _checked(patches, f"the patches of {column.name}", (*rows, 4), "int32")
    data = pa.py_buffer(values.view(torch.uint8).numpy() if len(values) else b"")
    offsets = pa.py_buffer(np.array([0, data.size], np.int64))
    one_list = pa.array([0, len(values)], pa.int32())
    return [
        pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, data]),
        pa.ListArray.from_arrays(one_list, positions.numpy()),
        pa.ListArray.from_arrays(one_list, pa.FixedSizeListArray.from_arrays(patches.numpy().ravel(), 4)),
    ]


def _checked(tensor: "torch.Tensor | None", name: str, shape: tuple[int, ...], dtype: str) -> "torch.Tensor":
    if tensor is None or tensor.shape != shape or str(tensor.dtype) != f"torch.{dtype}":
        found = "nothing" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
        raise CaptureError(f"{name}: expected {dtype} {list(shape)}, got {found}")
    return tensor.contiguous()


def decode(table: pa.Table, manifest: Manifest) -> Iterator[Record]:
    """Records that own their memory."""
    import torch

    def tensor(values: pa.Array) -> torch.Tensor:
        return torch.from_numpy(values.to_numpy(zero_copy_only=False, writable=True))

    columns = {column.name: column for column in manifest.columns}
    for index in range(len(table)):
        row: dict[str, Any] = {name: table[name][index] for name in table.column_names}
        record = Record(
            id=row["id"].as_py(),
            columns=columns,
            features={},
            positions={},
            patches={},
            prompt_token_ids=row["prompt_token_ids"].as_py(),
            output_token_ids=row["output_token_ids"].as_py(),
            output_text=row["output_text"].as_py(),
            meta=row["meta"].as_py() if "meta" in row else {},
        )
        for name, column in columns.items():
            if column.one_row:
                record.features[name] = tensor(row[name].values) if row[name].is_valid else None
                continue
            data, dtype = bytearray(row[name].as_buffer()), getattr(torch, column.dtype)
            values = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
            record.features[name] = values.view(-1, column.width)
            record.positions[name] = tensor(row[f"_positions_{name}"].values)
            record.patches[name] = tensor(row[f"_patches_{name}"].values.flatten()).view(-1, 4)
        yield record
