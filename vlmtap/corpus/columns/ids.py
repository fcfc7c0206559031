"""Makes a row's id from its id column, or from its image and text. Resuming depends on these ids."""

import hashlib
import json
import math
import os
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from vlmtap.corpus.columns.blobs import image_blobs, is_inline
from vlmtap.corpus.redaction import may_contain, redacted_text

_DIGEST_BYTES = 10
_UNESCAPED = bytes(range(0x20, 0x7F)).translate(None, b'"\\')
"""The characters that JSON does not escape."""
_to_json = json.JSONEncoder(sort_keys=True, default=repr).encode


def cell_id(value: Any) -> str | None:
    """The id in a cell of the id column, or None if the cell cannot be one."""
    if isinstance(value, str):
        return redacted_text(value)
    if isinstance(value, float):  # pandas writes 7 as 7.0 in a column that has a gap
        return None if not math.isfinite(value) else str(int(value) if value.is_integer() else value)
    if isinstance(value, bytes):
        return value.hex()
    return None if value is None or isinstance(value, list | dict) else str(value)


def image_id(value: Any) -> str:
    """Return the image part of an id: each image's path, or a digest if the cell holds its data."""
    match value:
        case (str() as path) | {"path": str() as path} if path and not is_inline(path):
            return redacted_text(path.strip().replace("\\", "/"))
        case [str(), *_]:
            return "+".join(map(image_id, value))
        case None:
            return ""
        case [list() | float(), *_]:
            return _digest(repr(value).encode())
    try:
        blobs = image_blobs(value, "")
    except ValueError:  # the row fails with this cause once it is converted
        return _digest(redacted_text(repr(value)).encode())
    return "+".join(
        _digest(blob.get("data") or os.fsencode(redacted_text(os.fsdecode(blob.get("location", b"")))))
        for blob in blobs
    )


def text_suffix(texts: Sequence[Any]) -> str:
    """Return the text part of an id: `#` and a digest of the row's texts, or "" if it has none."""
    if not any(texts):
        return ""
    return f"#{_digest(redacted_text(_to_json(list(texts))).encode())}"


def text_suffixes(columns: Sequence[pa.Array]) -> pa.Array:
    """Compute `text_suffix` for whole string columns. It is valid only for rows with no empty cell."""
    written = pc.binary_join_element_wise(*map(_json_strings, columns), ", ")
    distinct = pc.binary_join_element_wise("[", written, "]", "").dictionary_encode()
    texts = distinct.dictionary
    if may_contain(texts, "://"):
        texts = pa.array(map(redacted_text, texts.to_pylist()), pa.string())
    empty, digests = hashlib.blake2b(digest_size=_DIGEST_BYTES), []
    for text in texts.cast(pa.binary()).to_numpy(zero_copy_only=False).tolist():
        hasher = empty.copy()  # Copying is quicker than making one.
        hasher.update(text)
        digests.append(hasher.digest())
    in_hex = pa.py_buffer(b"".join(digests).hex().encode())
    array = pa.Array.from_buffers(pa.binary(2 * _DIGEST_BYTES), len(digests), [None, in_hex])
    return pc.binary_join_element_wise("#", array.cast(pa.string()), "").take(distinct.indices)


def _json_strings(texts: pa.Array) -> pa.Array:
    texts = texts.fill_null("")
    if not bytes(texts.buffers()[2]).translate(None, _UNESCAPED):
        return pc.binary_join_element_wise('"', texts, '"', "")
    return pa.array(
        map(encode_basestring_ascii, texts.to_numpy(zero_copy_only=False)), pa.string(), size=len(texts)
    )


def hold_credentials(values: Sequence[Any]) -> bool:
    written = json.dumps(list(values), skipkeys=True, default=lambda _: None)
    return redacted_text(written) != written


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=_DIGEST_BYTES).hexdigest()
