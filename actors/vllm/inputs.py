"""A prepared prompt in the form that vLLM's engine takes."""

import hashlib
import secrets
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from vllm.inputs import mm_input, tokens_input
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFieldElem,
    MultiModalFlatField,
    MultiModalKwargsItem,
    MultiModalKwargsItems,
    PlaceholderRange,
)

from vlmtap.actors.families import VisionFamily
from vlmtap.actors.families.base import EMBEDDINGS_INPUT, FEATURES_INPUT
from vlmtap.actors.families.layout import ImageLayout, unplaced
from vlmtap.actors.pixel_scaling import SCALING_INPUT
from vlmtap.actors.preprocess.files import to_picture
from vlmtap.actors.preprocess.layout import PromptLayout
from vlmtap.actors.preprocess.packed_prompt import PackedPrompt
from vlmtap.actors.vllm.request_metadata import (
    BUFFERED_INPUT_PREFIX,
    IMAGE_METADATA_INPUT,
    ROTARY_INPUT,
    image_metadata,
)
from vlmtap.errors import BadRequestError
from vlmtap.types.request import Embeddings


def engine_input(prompt: PackedPrompt, family: object, key: int, run_tower: bool) -> Any:
    """Build vLLM's input for a prompt. With `run_tower`, its images bypass the encoder cache."""
    layout = prompt.layout
    if not prompt.images or not isinstance(family, VisionFamily):
        return tokens_input(layout.token_ids)
    items, hashes, ranges, start = [], [], [], 0
    for image, rows, metadata in zip(
        prompt.images, layout.images, image_metadata(key, layout.images), strict=True
    ):
        places = {BUFFERED_INPUT_PREFIX + name: place for name, place in image.places.items()}
        inputs = {**image.inputs, **places, IMAGE_METADATA_INPUT: metadata}
        stop, name = start + rows.count("image_embeds"), image.digest
        if layout.rotary is not None:
            inputs |= {} if start else {ROTARY_INPUT: layout.rotary.ravel()}
            # The prefix cache keys a block by its tokens and image hashes, not by its positions.
            name += hashlib.sha256(layout.rotary[:, layout.image_positions[start:stop]].tobytes()).hexdigest()
        items.append(
            MultiModalKwargsItem(
                {name: element(name, torch.as_tensor(data), family) for name, data in inputs.items()}
            )
        )
        # A random hash misses every cache, so the image must go through the tower.
        hashes.append(secrets.token_hex(32) if run_tower else name)
        ranges.append(_placeholder(layout.image_positions[start:stop]))
        start = stop
    return mm_input(
        layout.token_ids, MultiModalKwargsItems({"image": items}), {"image": hashes}, {"image": ranges}
    )


async def render_with_vllm(renderer: Any, prompt: PackedPrompt) -> tuple[Any, PromptLayout]:
    """The generic path: vLLM's own processor expands the images of a model that has no family."""
    layout = prompt.layout
    if any(isinstance(image, Embeddings) for image in prompt.pictures) or len(layout.answer_positions):
        raise BadRequestError(
            "embeddings, and supplied answers about images, need a family file for this model"
        )
    pictures = [to_picture(image) for image in prompt.pictures if not isinstance(image, Embeddings)]
    raw = {"prompt_token_ids": layout.token_ids, "multi_modal_data": {"image": pictures}}
    (rendered,) = await renderer.render_cmpl_async([raw])
    filled = [
        place.offset + (np.arange(place.length) if place.is_embed is None else np.flatnonzero(place.is_embed))
        for place in rendered["mm_placeholders"]["image"]
    ]
    images = tuple(ImageLayout({"image_embeds": unplaced(len(positions))}) for positions in filled)
    token_ids = list(rendered["prompt_token_ids"])
    return rendered, replace(
        layout, token_ids=token_ids, images=images, image_positions=np.concatenate(filled)
    )


def element(name: str, data: torch.Tensor, family: VisionFamily) -> MultiModalFieldElem:
    """Wrap one image input as a vLLM field, which says how it is batched and whether it stays on the CPU."""
    on_host = name in (*family.host_inputs, IMAGE_METADATA_INPUT, ROTARY_INPUT) or name.startswith(
        BUFFERED_INPUT_PREFIX
    )
    if on_host or name in (*family.stacked_inputs, EMBEDDINGS_INPUT, FEATURES_INPUT, SCALING_INPUT):
        field = MultiModalBatchedField(keep_on_cpu=on_host)
    else:
        field = MultiModalFlatField(slices=[slice(0, len(data))])
    return MultiModalFieldElem(data=data, field=field)


def _placeholder(positions: np.ndarray) -> PlaceholderRange:
    offset, length = int(positions[0]), int(positions[-1] - positions[0]) + 1
    if length == len(positions):
        return PlaceholderRange(offset, length)
    return PlaceholderRange(offset, length, torch.from_numpy(np.isin(np.arange(length), positions - offset)))
