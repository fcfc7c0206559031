"""The HTTP encoding of tensors, records and errors, which the server and the client share."""

import dataclasses
import json
import math
from typing import Any, TypeVar

import pybase64
import safetensors.torch
import torch

from vlmtap import errors
from vlmtap.errors import BadRequestError
from vlmtap.taps.compact import Packed, pack, unpack
from vlmtap.types.record import Column, Record

JSON = "application/json"
SAFETENSORS = "application/x-safetensors"

ERROR_STATUS: dict[type[errors.VlmtapError], int] = {
    errors.TooLargeError: 413,
    errors.BadRequestError: 400,
    errors.UsageError: 400,
    errors.CaptureError: 500,
    errors.UnavailableError: 503,
    errors.StoreError: 500,
    errors.VlmtapError: 500,
}
"""The HTTP status of each error. The first match wins, so subclasses come before their bases."""

_SAFETENSORS_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}
_PARTS = ("positions", "patches", "indices")
_CODED_FORMS = ("int8", "bits")
_DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "int32")}


@dataclasses.dataclass(frozen=True)
class Stored:
    """Where the service has durably stored a row."""

    id: str
    store: str
    """What `vlmtap.open` takes."""
    shard: str
    """The Parquet file that holds the row."""
    created: bool
    """False if the same request had stored it before."""


_Reply = TypeVar("_Reply", Column, Record, Stored)


def encode_tensor(tensor: torch.Tensor) -> dict[str, Any]:
    """Encode a tensor for JSON. `data` is base64 of the little-endian values in row-major order."""
    if (dtype := str(tensor.dtype).removeprefix("torch.")) not in _DTYPES:
        raise BadRequestError(f"a {dtype} tensor cannot be sent; convert it to float32")
    return _encode(tensor)


def _encode(tensor: torch.Tensor) -> dict[str, Any]:
    dtype = str(tensor.dtype).removeprefix("torch.")
    data = (
        tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data if tensor.numel() else b""
    )
    return {"shape": list(tensor.shape), "dtype": dtype, "data": pybase64.b64encode_as_string(data)}


def decode_tensor(shape: list[int], dtype: str, data: str) -> torch.Tensor:
    raw = decode_base64(data, "a tensor's data")
    expected = math.prod(shape) * _DTYPES[dtype].itemsize
    if len(raw) != expected:
        raise BadRequestError(
            f"a {dtype} tensor of shape {shape} has {expected} bytes, but data has {len(raw)}"
        )
    if not raw:
        return torch.empty(shape, dtype=_DTYPES[dtype])
    return torch.frombuffer(bytearray(raw), dtype=_DTYPES[dtype]).reshape(shape)


def decode_base64(text: str, what: str) -> bytes:
    try:
        # The base64 command wraps its lines.
        return pybase64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise BadRequestError(f"{what} is not valid base64") from None


def record_to_json(record: Record) -> bytes:
    features, scales = _packed_features(record)
    body = _description(record) | {
        "features": {name: _encode(features[name]) if name in features else None for name in record.features},
        "positions": {name: tensor.tolist() for name, tensor in record.positions.items()},
        "patches": {name: tensor.tolist() for name, tensor in record.patches.items()},
        "indices": {name: tensor.tolist() for name, tensor in record.indices.items()},
    }
    if scales:
        body["scales"] = {name: tensor.tolist() for name, tensor in scales.items()}
    return json.dumps(body, separators=(",", ":")).encode()


def record_to_safetensors(record: Record) -> bytes:
    """Encode a record as a safetensors file.

    Each tap has the tensor `NAME`, and may have `NAME.positions`, `NAME.patches`, `NAME.indices` and
    `NAME.scales`. The other fields are JSON in the metadata.
    """
    tensors, scales = _packed_features(record)
    tensors |= {f"{name}.scales": tensor for name, tensor in scales.items()}
    for part in _PARTS:
        tensors |= {f"{name}.{part}": tensor for name, tensor in getattr(record, part).items()}
    # safetensors refuses tensors that share memory, as the positions of two taps may.
    owned, storages = {}, set()
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage().data_ptr()
        shared = storage in storages or not tensor.is_contiguous()
        owned[name] = tensor.clone(memory_format=torch.contiguous_format) if shared else tensor
        storages.add(storage)
    return safetensors.torch.save(owned, {"record": json.dumps(_description(record))})


def record_from_safetensors(data: bytes | memoryview) -> Record:
    """Decode a record. Its tensors are views of `data` if that is writable, and otherwise of one copy."""
    file = memoryview(data if isinstance(data, memoryview) and not data.readonly else bytearray(data))
    header_end = 8 + int.from_bytes(file[:8], "little")
    header = json.loads(bytes(file[8:header_end]))
    description = json.loads(header.pop("__metadata__")["record"])
    tensors = {name: _view(file[header_end:], **entry) for name, entry in header.items()}
    columns = {name: from_fields(Column, fields) for name, fields in description.pop("columns").items()}
    rows: dict[str, Any] = {
        "columns": columns,
        "features": {name: _unpacked(tensors, name, column) for name, column in columns.items()},
    }
    for part in _PARTS:
        rows[part] = {name: tensors[key] for name in columns if (key := f"{name}.{part}") in tensors}
    return from_fields(Record, description | rows)


def _view(data: memoryview, dtype: str, shape: list[int], data_offsets: list[int]) -> torch.Tensor:
    """Return one tensor of a safetensors file. The library's own reader would copy it."""
    kind, values = _SAFETENSORS_DTYPES[dtype], data[slice(*data_offsets)]
    return (torch.frombuffer(values, dtype=kind) if values else torch.empty(0, dtype=kind)).view(shape)


def from_fields(kind: type[_Reply], fields: dict[str, Any]) -> _Reply:
    """Build a dataclass from a reply, ignoring any fields that a newer service has added."""
    known = {field.name for field in dataclasses.fields(kind)}
    return kind(**{name: value for name, value in fields.items() if name in known})


def _packed_features(record: Record) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """Return the features that have a value, each in its compact form if it has one, and their scales."""
    features = {name: tensor for name, tensor in record.features.items() if tensor is not None}
    scales = {}
    for name, column in record.columns.items():
        if name in features and column.compact in _CODED_FORMS:
            packed = pack(features[name].numpy(), column.compact)
            features[name] = torch.from_numpy(packed.codes)
            if packed.scales is not None:
                scales[name] = torch.from_numpy(packed.scales)
    return features, scales


def _unpacked(tensors: dict[str, torch.Tensor], name: str, column: Column) -> torch.Tensor | None:
    values, scales = tensors.get(name), tensors.get(f"{name}.scales")
    # Floats need no unpacking, so the tap is not parsed. A newer service may know taps that this code lacks.
    if values is None or values.is_floating_point() or column.compact is None:
        return values
    packed = Packed(values.numpy(), None if scales is None else scales.numpy())
    return torch.from_numpy(unpack(packed, column.compact, column.width))


def _description(record: Record) -> dict[str, Any]:
    return {
        "id": record.id,
        "prompt_token_ids": record.prompt_token_ids,
        "output_token_ids": record.output_token_ids,
        "output_text": record.output_text,
        "columns": {name: dataclasses.asdict(column) for name, column in record.columns.items()},
    } | ({"frame_times": record.frame_times} if record.frame_times else {})
