"""Carries vlmtap's data through vLLM to the ranks, in sampling parameters and in image inputs."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import torch

from vlmtap.actors.families.layout import ImageLayout
from vlmtap.actors.protocol import IMAGE_SPACES, CapturePlan, Space
from vlmtap.actors.worker.tracker import BatchSegment

KEY = "vlmtap"
HEADS = "vlmtap_heads"
MOST_KV_BYTES = "vlmtap_most_kv_bytes"
"""Set for an engine that shares its GPU with the caller."""
IMAGE_METADATA_INPUT = "vlmtap_image_metadata"
ROTARY_INPUT = "vlmtap_rotary"
"""An input of a prompt's first image that holds the rotary positions of all its tokens, flattened."""
BUFFERED_INPUT_PREFIX = "vlmtap_place_of_"
"""Prefixes the name of an input that holds a locator into a pixel buffer, in place of the tensor."""
NAN_LOGITS = "vlmtap_nan_logits"
"""The stop reason of a request whose logits overflowed."""
OWNER_VARIABLE = "VLMTAP_OWNER_PID"
"""Holds the replica's pid if it is on the same node, so that the ranks can exit when it dies."""


def capture_plan_args(capture_plan: CapturePlan) -> dict[str, bytes]:
    return {KEY: msgspec.msgpack.encode(capture_plan)}


def read_capture_plan(sampling_params: Any) -> CapturePlan | None:
    """Return a request's capture plan, or None for the dummy requests of vLLM's warm-up."""
    encoded = ((sampling_params and sampling_params.extra_args) or {}).get(KEY)
    return msgspec.msgpack.decode(encoded, type=CapturePlan) if encoded else None


def image_metadata(key: int, images: Sequence[ImageLayout]) -> Iterator[torch.Tensor]:
    """For each image, `[spaces, 3]`: its request's key, its first position and its row count.

    The metadata is one of the image's inputs, so it stays with the image however the engine batches.
    """
    for index, image in enumerate(images):
        earlier = images[:index]
        yield torch.tensor(
            [
                (key, sum(other.count(space) for other in earlier), image.count(space))
                for space in IMAGE_SPACES
            ]
        )


def read_image_metadata(metadata: torch.Tensor) -> dict[Space, list[BatchSegment]]:
    segments: dict[Space, list[BatchSegment]] = {}
    for space, entries in zip(IMAGE_SPACES, metadata.transpose(0, 1).tolist(), strict=True):
        segments[space], offset = [], 0
        for key, position, count in entries:
            segments[space].append(BatchSegment(key, offset, position, count))
            offset += count
    return segments
