"""Removes passwords and signatures from the URLs in a corpus's ids and labels, since stores get published."""

import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from vlmtap.io.credentials import redact, without_credentials

_ONE_URL = re.compile(r"[\w+]+://\S*")


def redacted_text(text: str) -> str:
    if "://" not in text:
        return text
    return without_credentials(text) if _ONE_URL.fullmatch(text) else redact(text)


def redacted_array(array: pa.Array) -> pa.Array:
    """The array with `redacted_text` applied to every string in it, at any depth."""
    if "string" not in str(array.type) or not any(may_contain(array, mark) for mark in "=@%"):
        return array
    if array.type in (pa.string(), pa.large_string()):
        urls = pc.match_substring_regex(array, "(?s)://.*[=@%]|=.*://").fill_null(False)
        cleaned = pa.array(map(redacted_text, array.filter(urls).to_pylist()), array.type)
        return pc.replace_with_mask(array, urls, cleaned)
    if pa.types.is_struct(array.type):
        fields = [redacted_array(array.field(index)) for index in range(array.type.num_fields)]
        return pa.StructArray.from_arrays(fields, fields=list(array.type), mask=array.is_null())
    if not may_contain(array, "://"):
        return array
    return pa.array(map(_redacted_value, array.to_pylist()), array.type)


def may_contain(array: pa.Array, text: str) -> bool:
    """Return False if no string in the array contains `text`, by one fast search of the raw buffers."""
    buffers = array.buffers()
    if array.type in (pa.string(), pa.large_string()):
        buffers = buffers[2:]  # the first two hold the nulls and the offsets
    return any(text.encode() in buffer.to_pybytes() for buffer in buffers if buffer is not None)


def _redacted_value(value: Any) -> Any:
    match value:
        case str():
            return redacted_text(value)
        case list() | tuple():
            return type(value)(map(_redacted_value, value))
        case dict():
            return {name: _redacted_value(item) for name, item in value.items()}
    return value
