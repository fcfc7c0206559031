"""Hashes of a request's files and of the model's inputs. Stores keep them, so they must never change."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import blake3
import numpy as np

from vlmtap.types.request import Embeddings, Page, Video

if TYPE_CHECKING:
    import torch

_VALUES_SAMPLED = 4096


def content_hash(files: Sequence[np.ndarray | bytes | Embeddings | Video | Page]) -> str:
    """The hash of a request's images, or of its video's files, once they have been fetched."""
    whole = blake3.blake3()
    for file in files:
        for one in file.files if isinstance(file, Video) else (file,):
            whole.update(_file_hash(one))
    return whole.hexdigest()


def pixel_hash(inputs: "Sequence[np.ndarray | torch.Tensor]") -> str:
    """The hash of the shapes of a processor's outputs, and of a fixed sample of their values.

    Another way to decode, resize or normalise changes values all over a picture, so a sample shows it.
    Hashing every value would slow the preparers.
    """
    whole = blake3.blake3()
    for values in inputs:
        flat = values.reshape(-1)
        places = np.arange(min(len(flat), _VALUES_SAMPLED))
        if len(flat) > _VALUES_SAMPLED:
            places = places * 2654435761 % len(flat)  # A prime stride cannot line up with rows or patches.
        whole.update(repr(tuple(values.shape)).encode()).update(_as_bytes(flat[places]))
    return whole.hexdigest()


def _file_hash(file: np.ndarray | bytes | Embeddings | Page) -> bytes:
    if isinstance(file, Page):
        return blake3.blake3(f"{file.file_digest} {file.number or 1}".encode()).digest()
    if isinstance(file, bytes):
        return blake3.blake3(file).digest()
    values, grid = (file.values, file.grid) if isinstance(file, Embeddings) else (file, None)
    return blake3.blake3(repr((tuple(values.shape), grid)).encode()).update(_as_bytes(values)).digest()


def _as_bytes(values: "np.ndarray | torch.Tensor") -> bytes:
    if isinstance(values, np.ndarray):
        return values.tobytes()
    return (
        (values.float() if values.is_floating_point() else values).numpy().tobytes()
    )  # NumPy lacks bfloat16
