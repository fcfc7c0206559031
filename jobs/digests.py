"""What a store remembers of a row, to tell on resume whether its id still means the same request.

Stores keep these digests, so how they are made must never change.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from typing import Any

from vlmtap.corpus.files import is_url

_PART = 8
_UNKNOWN = "0" * _PART
DIGEST_LENGTH = 3 * _PART


def row_digest(row: dict[str, Any], sizes: Sequence[int | None]) -> str:
    """Three parts in hex: the row's text, its images' sizes in bytes, and their files' names."""
    turns = None if row["messages"] is None else json.loads(row["messages"])
    names = [_file_name(blob) for blob in row["images"]]
    text = _hash([row["prompt"], turns, row["answer"], len(names)])
    return text + "".join(_UNKNOWN if None in known else _hash(list(known)) for known in (sizes, names))


def differs(stored: str, current: str) -> bool:
    """Names count only where a size is unknown, as a URL's is."""
    text, sizes, names = (
        {stored[start : start + _PART], current[start : start + _PART]}
        for start in range(0, DIGEST_LENGTH, _PART)
    )
    images = names if _UNKNOWN in sizes else sizes
    return len(text) > 1 or len(images - {_UNKNOWN}) > 1


def _file_name(blob: dict[str, Any]) -> str | None:
    """Without the folder, which changes when a corpus moves, or a URL's query, which may be a signature."""
    if blob["location"] is None or blob["offset"] is not None:
        return None
    location = os.fsdecode(blob["location"])
    return (location.partition("?")[0] if is_url(location) else location).rpartition("/")[2]


def _hash(value: object) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=_PART // 2).hexdigest()
