"""The digest that a shard's footer keeps of each row, from which a resumed job detects changes.

Stores keep these digests, so how a part is computed must never change. New parts go at the end.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from vlmtap.io.credentials import redact
from vlmtap.types.record import InputHashes

_PART_LENGTH = 8
UNKNOWN = "0" * _PART_LENGTH


class RowDigest(NamedTuple):
    """Short hex hashes of a row's inputs. Older stores have only the first three parts, or no digest."""

    text: str = UNKNOWN
    """The prompt, messages and answer, the number of images, and a clip's bounds."""
    sizes: str = UNKNOWN
    """The images' sizes in bytes."""
    names: str = UNKNOWN
    """The images' file names, without their folders."""
    labels: str = UNKNOWN
    """The corpus's own columns."""
    versions: str = UNKNOWN
    """Each image's location, and its modification time or ETag. If it matches, `content` does too."""
    content: str = UNKNOWN
    """The images' bytes."""
    pixels: str = UNKNOWN
    """What the model's processor made of the images."""

    @classmethod
    def parse(cls, digest: str) -> Self:
        starts = range(0, min(len(digest), DIGEST_LENGTH), _PART_LENGTH)
        return cls(*(digest[start : start + _PART_LENGTH] for start in starts))

    def with_hashes(self, hashes: InputHashes | None) -> Self:
        if hashes is None:
            return self
        return self._replace(content=shortened(hashes.content), pixels=shortened(hashes.pixels))

    def __str__(self) -> str:
        return "".join(self)


DIGEST_LENGTH = len(RowDigest._fields) * _PART_LENGTH


def differ(stored: str, current: str) -> bool:
    """Whether two parts are both known, and are not the same."""
    return stored != current and UNKNOWN not in (stored, current)


def shortened(hash_in_hex: str) -> str:
    return hash_in_hex[:_PART_LENGTH]


def hash_of(value: object) -> str:
    return _hash_text(json.dumps(value))


def hash_of_labels(meta: Mapping[str, Any] | None) -> str:
    """Hash a row's labels, equally for the corpus and the shard, and ignoring signatures in URLs."""
    given = {name: value for name, value in (meta or {}).items() if value is not None}
    text = json.dumps(given, sort_keys=True, default=str)
    return _hash_text(redact(text) if "://" in text else text)


def _hash_text(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=_PART_LENGTH // 2).hexdigest()
