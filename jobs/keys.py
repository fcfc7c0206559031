"""Ids as 16-byte keys, which NumPy can sort and search."""

import hashlib
from collections.abc import Iterable

import numpy as np

KEY = np.dtype("S16")


def key_bytes(ids: Iterable[str]) -> list[bytes]:
    return [hashlib.blake2b(name.encode(), digest_size=KEY.itemsize).digest() for name in ids]


def keys_of(ids: Iterable[str]) -> np.ndarray:
    return np.array(key_bytes(ids), KEY)


def part_of(keys: np.ndarray, parts: int) -> np.ndarray:
    return keys.view(np.uint8)[:: KEY.itemsize].astype(np.int16) % parts


def among(keys: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    if not len(sorted_keys):
        return np.zeros(len(keys), bool)
    return sorted_keys.take(np.searchsorted(sorted_keys, keys), mode="clip") == keys


def among_parts(keys: np.ndarray, parts: list[np.ndarray]) -> np.ndarray:
    """`parts` are sorted, and split by `part_of`."""
    owners = part_of(keys, len(parts))
    found = np.zeros(len(keys), bool)
    for part, sorted_keys in enumerate(parts):
        found[owners == part] = among(keys[owners == part], sorted_keys)
    return found
