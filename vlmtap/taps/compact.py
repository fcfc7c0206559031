"""The compact forms `+half`, `+int8` and `+bits`, and their conversion to and from floats.

A record always holds floats, already rounded to what the form can hold. Packing such values loses nothing,
so a store and the HTTP reply call `pack`, and their readers get the same floats back from `unpack`.
"""

from dataclasses import dataclass

import numpy as np

INT8_LIMIT = 127
_SCALE_MASK = np.uint32(0xFFFF_FF80)
"""Keeps 17 significant bits of a scale, so that its product with a 7-bit code is exact in float32."""


@dataclass(frozen=True)
class Packed:
    """Values in a compact form."""

    codes: np.ndarray
    """`[..., width]` of float16 or int8. For `bits`, the uint8 result of `np.packbits`."""
    scales: np.ndarray | None = None
    """For `int8`, float32 `[...]`. A row's values are its codes times its scale."""


def pack(values: np.ndarray, form: str) -> Packed:
    """Convert finite floats `[..., width]`. Raises OverflowError if `half` cannot hold one of them."""
    if form == "bits":
        return Packed(np.packbits(values > 0, axis=-1))
    if form == "half":
        with np.errstate(over="ignore"):
            codes = values.astype(np.float16, copy=False)
        if np.isinf(codes).any():
            raise OverflowError(f"{np.abs(values).max():.6g} is beyond 65504, the largest float16")
        return Packed(codes)
    values = values.astype(np.float32, copy=False)
    largest = np.abs(values).max(-1, keepdims=True)
    scales = ((largest / np.float32(INT8_LIMIT)).view(np.uint32) & _SCALE_MASK).view(np.float32)
    steps = np.rint(values / np.where(scales > 0, scales, np.float32(1)))
    return Packed(steps.clip(-INT8_LIMIT, INT8_LIMIT).astype(np.int8), scales[..., 0])


def unpack(packed: Packed, form: str, width: int) -> np.ndarray:
    """Return `[..., width]`: float16 for `half`, and otherwise float32. Bits become +1 and -1."""
    if form == "half":
        return packed.codes
    if form == "bits":
        return np.unpackbits(packed.codes, axis=-1, count=width).astype(np.float32) * 2 - 1
    assert packed.scales is not None, "int8 codes need their scales"
    return packed.codes * packed.scales[..., None]


def packed_row_bytes(form: str, width: int) -> int:
    """The size of one row in that form, with its scale."""
    return {"half": 2 * width, "int8": width + 4, "bits": -(-width // 8)}[form]
