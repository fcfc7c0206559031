"""Loads image embeddings from a blob's bytes, without unpickling anything."""

import io
from typing import Any

import numpy as np
import safetensors.torch
import torch

from vlmtap.corpus.schema import Blob
from vlmtap.errors import BadRequestError
from vlmtap.types.request import Embeddings, StoredEmbeddings


def load_embeddings(blob: Blob, data: bytes) -> list[Embeddings]:
    """Return one `Embeddings` for `[rows, width]`, or one for each image of `[images, rows, width]`."""
    try:
        values = _tensor(blob, data)
    except (ValueError, TypeError, EOFError, RuntimeError, safetensors.SafetensorError) as error:
        raise BadRequestError(f"the embeddings cannot be read: {error}") from None
    if values.ndim not in (2, 3) or not values.is_floating_point() or not values.numel():
        raise BadRequestError(
            f"embeddings must be floats [rows, width], not {values.dtype} {list(values.shape)}"
        )
    stage: Any = blob["embeddings"]
    grid = (blob["grid"][0], blob["grid"][1]) if "grid" in blob else None
    if "prompt_token_ids" in blob:
        prompt, index = blob["prompt_token_ids"], blob["image_index"]
        return [StoredEmbeddings(values, stage, grid, prompt_token_ids=prompt, image_index=index)]
    images = [values] if values.ndim == 2 else [image.clone() for image in values]
    return [Embeddings(image, stage, grid) for image in images]


def _tensor(blob: Blob, data: bytes) -> torch.Tensor:
    if "dtype" in blob:
        dtype = getattr(torch, blob["dtype"], None)
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"{blob['dtype']} is not a type of number")
        return torch.frombuffer(bytearray(data), dtype=dtype).reshape(blob["shape"])
    if data.startswith(b"\x93NUMPY"):
        return torch.from_numpy(np.load(io.BytesIO(data), allow_pickle=False)).contiguous()
    if data[8:9] != b"{":
        raise ValueError("the file is neither .npy nor .safetensors")
    tensors = safetensors.torch.load(data)
    if len(tensors) != 1:
        raise ValueError(f"the file must hold one tensor, not {sorted(tensors)}")
    return next(iter(tensors.values()))
