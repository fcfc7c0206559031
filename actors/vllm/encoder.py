"""Wraps a model's vision encoder, so that its rows can be captured and its inputs replaced."""

from functools import partial
from typing import Any

import torch

from vlmtap.actors import pixel_buffer
from vlmtap.actors.families import VisionFamily
from vlmtap.actors.families.base import EMBEDDINGS_INPUT, FEATURES_INPUT
from vlmtap.actors.families.table import first
from vlmtap.actors.pixel_scaling import SCALING_INPUT, normalised
from vlmtap.actors.vllm.inputs import element
from vlmtap.actors.vllm.request_metadata import (
    BUFFERED_INPUT_PREFIX,
    IMAGE_METADATA_INPUT,
    ROTARY_INPUT,
    read_image_metadata,
)
from vlmtap.actors.worker.recorder import Recorder


def wrap_encoder(
    model: Any, family: VisionFamily, recorder: Recorder, device: torch.device, dtype: torch.dtype
) -> None:
    """Replace the model's `embed_multimodal` with a wrapper.

    The wrapper tells the recorder which request each image belongs to, reads the pixels from their buffer,
    and skips the tower for an image that was given as embeddings.
    """
    encode = model.embed_multimodal

    def embed_multimodal(**inputs: Any) -> Any:
        if IMAGE_METADATA_INPUT not in inputs:  # vLLM is measuring memory.
            return encode(**inputs)
        inputs.pop(ROTARY_INPUT, None)
        for space, segments in read_image_metadata(inputs.pop(IMAGE_METADATA_INPUT)).items():
            recorder.expect(space, segments)
        for name in [
            name.removeprefix(BUFFERED_INPUT_PREFIX)
            for name in inputs
            if name.startswith(BUFFERED_INPUT_PREFIX)
        ]:
            elements = [
                element(name, pixel_buffer.get(place), family)
                for place in inputs.pop(BUFFERED_INPUT_PREFIX + name).tolist()
            ]
            inputs[name] = elements[0].field.reduce_data(
                elements, device=device, pin_memory=device.type == "cuda"
            )
        if SCALING_INPUT in inputs:
            scale = partial(normalised, scaling=inputs.pop(SCALING_INPUT)[0], dtype=dtype)
            pixels = inputs["pixel_values"]
            inputs["pixel_values"] = list(map(scale, pixels)) if isinstance(pixels, list) else scale(pixels)
        if EMBEDDINGS_INPUT in inputs:
            images = list(inputs[EMBEDDINGS_INPUT])
        elif FEATURES_INPUT in inputs:
            images = [family.project(model, features) for features in inputs[FEATURES_INPUT]]
        else:
            images = list(family.encode(encode, inputs))
        for rows in images:
            if recorder.is_active("image_embeds"):  # A failure ends it for the rest of the batch.
                recorder.observe("image_embeds", first, rows)
        recorder.finish_image_batch()
        return images

    model.embed_multimodal = embed_multimodal
    if hasattr(model, "get_mrope_input_positions"):
        model.get_mrope_input_positions = partial(_rotary_positions, model.get_mrope_input_positions)


def _rotary_positions(own: Any, input_tokens: list[int], mm_features: list[Any]) -> tuple[torch.Tensor, int]:
    """Return M-RoPE positions `[3, tokens]`, and the offset to add to a generated token's index."""
    if not mm_features or ROTARY_INPUT not in mm_features[0].data:
        return own(input_tokens, mm_features)
    given = mm_features[0].data[ROTARY_INPUT].data.view(3, -1)
    shift = int(given[:, -1].max()) + 1 - given.shape[1]
    later = torch.arange(given.shape[1], len(input_tokens)) + shift  # A request that was preempted has more.
    return torch.cat([given, later.expand(3, -1)], dim=1), shift
