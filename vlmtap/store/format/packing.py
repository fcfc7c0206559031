"""The bytes of one stored row of a tap, and the packing of `+int8` and `+bits` rows into them.

Records and readers hold floats. Only a shard holds packed rows.
"""

import numpy as np

from vlmtap.taps import compact
from vlmtap.types.record import Column

# The NumPy dtype that holds each stored dtype. NumPy has no bfloat16, so int16 holds its bits.
CARRIERS: dict[str, np.dtype] = {
    "float32": np.dtype("<f4"),
    "float16": np.dtype("<f2"),
    "bfloat16": np.dtype("<i2"),
}

# Neither name is a dtype of NumPy or torch, so a reader that expects plain values fails on it.
_PACKED_DTYPES = {"int8": "scaled_int8", "bits": "sign_bits"}


def is_packed(column: Column) -> bool:
    return column.compact in _PACKED_DTYPES


def stored_dtype(column: Column) -> str:
    """The name of the values' type in a shard, as its field's metadata gives it."""
    return _PACKED_DTYPES.get(column.compact or "", column.dtype)


def row_dtype(column: Column) -> np.dtype:
    """The NumPy dtype of one whole stored row."""
    if column.compact == "int8":
        return np.dtype([("codes", "i1", (column.width,)), ("scale", "<f4")])
    if column.compact == "bits":
        return np.dtype(("u1", (-(-column.width // 8),)))
    return np.dtype((CARRIERS[column.dtype], (column.width,)))


def pack(values: np.ndarray, column: Column) -> np.ndarray:
    """Turn `[width]` or `[rows, width]` floats into the bytes of a packed column."""
    assert column.compact is not None
    packed = compact.pack(values.reshape(-1, column.width), column.compact)
    if packed.scales is None:
        return packed.codes
    rows = np.empty(len(packed.codes), row_dtype(column))
    rows["codes"], rows["scale"] = packed.codes, packed.scales
    return rows.view(np.uint8)


def unpack(data: bytes | bytearray | memoryview, column: Column) -> np.ndarray:
    """Return stored bytes as `[rows, width]` values. Unless they are packed, this is a view of `data`."""
    rows = np.frombuffer(data, row_dtype(column))
    if column.compact == "int8":
        return compact.unpack(compact.Packed(rows["codes"], rows["scale"]), "int8", column.width)
    if column.compact == "bits":
        return compact.unpack(compact.Packed(rows), "bits", column.width)
    return rows


def widen_bfloat16(bits: np.ndarray) -> np.ndarray:
    return np.left_shift(bits.view("<u2"), 16, dtype=np.uint32).view("<f4")


def as_float32(values: np.ndarray, column: Column) -> np.ndarray:
    """Convert what `unpack` returned to float32, which holds every stored dtype exactly."""
    return widen_bfloat16(values) if column.dtype == "bfloat16" else values.astype(np.float32, copy=False)
