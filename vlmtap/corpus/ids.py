"""Makes a row's id from its id column, or from its image and text. Stores resume by these ids."""

import hashlib
import json
import math
import os
from collections.abc import Sequence
from typing import Any

from vlmtap.corpus.blobs import image_blobs, is_inline
from vlmtap.corpus.public import public_text

_to_json = json.JSONEncoder(sort_keys=True, default=repr).encode


def cell_id(value: Any) -> str | None:
    """The id in a cell of the id column, or None if the cell cannot be one."""
    if isinstance(value, str):
        return public_text(value)
    if isinstance(value, float):  # pandas writes 7 as 7.0 in a column that has a gap
        return None if not math.isfinite(value) else str(int(value) if value.is_integer() else value)
    if isinstance(value, bytes):
        return value.hex()
    return None if value is None or isinstance(value, list | dict) else str(value)


def image_id(value: Any) -> str:
    """The path of each image in a cell, or a digest of an image that the cell holds itself."""
    match value:
        case (str() as path) | {"path": str() as path} if path and not is_inline(path):
            return public_text(path.strip().replace("\\", "/"))
        case [str(), *_]:
            return "+".join(map(image_id, value))
        case None:
            return ""
        case [list() | float(), *_]:
            return _digest(repr(value).encode())
    try:
        blobs = image_blobs(value, "")
    except ValueError:  # the row fails with this cause once it is converted
        return _digest(public_text(repr(value)).encode())
    return "+".join(
        _digest(blob.get("data") or os.fsencode(public_text(os.fsdecode(blob.get("location", b"")))))
        for blob in blobs
    )


def text_suffix(texts: Sequence[Any]) -> str:
    """What follows the image in an id: a digest of the row's texts, or nothing if it has none."""
    if not any(texts):
        return ""
    written = f"[{', '.join(map(_to_json, texts))}]"  # Strings alone are encoded far faster than a list.
    return f"#{_digest(public_text(written).encode())}"


def hold_credentials(values: Sequence[Any]) -> bool:
    written = json.dumps(list(values), skipkeys=True, default=lambda _: None)
    return public_text(written) != written


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=10).hexdigest()
