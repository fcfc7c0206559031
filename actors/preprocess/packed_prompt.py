"""A prepared request in the form in which it reaches the replica."""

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
    inputs: dict[str, np.ndarray | torch.Tensor]
    places: dict[str, np.ndarray]
    """Of the inputs that are on the request's pixel buffer."""
    digest: str


@dataclass(frozen=True)
class PackedPrompt:
    layout: PromptLayout
    images: tuple[PackedImage, ...]
    nbytes: int
    pictures: tuple[np.ndarray | Embeddings, ...] = ()
    """For a model with no family file, whose images vLLM's processor takes."""
    hashes: InputHashes | None = None
    """Only for a job's row, which is a request that has a digest."""


def prepare_and_pack(
    prompt_processor: PromptProcessor, request: Request, address: pixel_buffer.BufferAddress | None
) -> PackedPrompt:
    """With no pixel buffer, the pixels travel with the rest."""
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
            # Unlike a tensor, an array is pickled as it is.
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
