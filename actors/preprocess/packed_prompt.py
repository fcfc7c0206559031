"""Preprocesses a request and packs the result, for sending from a preparer to the replica."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from vlmtap.actors import pixel_buffer
from vlmtap.actors.preprocess.files import fetch_media
from vlmtap.actors.preprocess.hashes import content_hash, pixel_hash
from vlmtap.actors.preprocess.layout import PromptLayout
from vlmtap.actors.preprocess.prompt_processor import PromptProcessor
from vlmtap.types.record import InputHashes
from vlmtap.types.request import Embeddings, Request, Video


@dataclass(frozen=True)
class PackedImage:
    """An image's inputs: the small ones by value, and the large ones in the shared pixel buffer."""

    inputs: dict[str, np.ndarray | torch.Tensor]
    places: dict[str, np.ndarray]
    """Where the remaining inputs are in the request's shared pixel buffer."""
    digest: str


@dataclass(frozen=True)
class PackedPrompt:
    """A preprocessed request, as the replica receives it."""

    layout: PromptLayout
    images: tuple[PackedImage, ...]
    nbytes: int
    pictures: tuple[np.ndarray | Embeddings, ...] = ()
    """Decoded images for vLLM's own processor. Only a model with no family file uses them."""
    hashes: InputHashes | None = None
    """Set only for a job's rows, which are the requests that have a digest."""


def prepare_and_pack(
    prompt_processor: PromptProcessor, request: Request, address: pixel_buffer.BufferAddress | None
) -> PackedPrompt:
    """Preprocess a request, and write its large tensors to the shared pixel buffer at `address`.

    Without an address, the tensors stay in the result.
    """
    files = tuple(map(fetch_media, request.images))
    prompt = prompt_processor.prepare(replace(request, images=files))

    def hashes(pixels: Sequence[np.ndarray | torch.Tensor]) -> InputHashes | None:
        return InputHashes(content_hash(files), pixel_hash(pixels)) if request.digest else None

    if not prompt.images:
        stills = [one for one in files if not isinstance(one, Video)]
        pictures = tuple(
            one if isinstance(one, Embeddings) else np.asarray(prompt_processor.picture(one))
            for one in stills
        )
        nbytes = sum(getattr(one, "nbytes", 0) for one in pictures)
        arrays = [one for one in pictures if isinstance(one, np.ndarray)]
        return PackedPrompt(prompt.layout, (), nbytes, pictures, hashes(arrays))
    large = [
        {name: tensor for name, tensor in image.inputs.items() if address and tensor.ndim > 1}
        for image in prompt.images
    ]
    places = iter(
        pixel_buffer.put(address, [tensor for some in large for tensor in some.values()]) if address else ()
    )
    images = tuple(
        PackedImage(
            # NumPy arrays are pickled without conversion, unlike tensors.
            {
                name: tensor if tensor.dtype == torch.bfloat16 else tensor.numpy()
                for name, tensor in image.inputs.items()
                if name not in buffered
            },
            {name: next(places) for name in buffered},
            image.digest,
        )
        for image, buffered in zip(prompt.images, large, strict=True)
    )
    tensors = [image.inputs[name] for image in prompt.images for name in sorted(image.inputs)]
    return PackedPrompt(prompt.layout, images, sum(one.nbytes for one in prompt.images), (), hashes(tensors))
