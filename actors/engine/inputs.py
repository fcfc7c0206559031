"""A prepared prompt in the form that vLLM's engine takes."""

import hashlib
import secrets
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from vllm import SamplingParams
from vllm.inputs import mm_input, tokens_input
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFieldElem,
    MultiModalFlatField,
    MultiModalKwargsItem,
    MultiModalKwargsItems,
    PlaceholderRange,
)
from vllm.sampling_params import RequestOutputKind

from vlmtap.actors.capture.layout import ImageLayout, Layout, unplaced
from vlmtap.actors.capture.messages import Order
from vlmtap.actors.engine.tickets import TICKET_INPUT, image_tickets, order_args
from vlmtap.actors.families import VisionFamily
from vlmtap.actors.families.base import EMBEDDINGS_INPUT, FEATURES_INPUT
from vlmtap.actors.prompts import Prompt, to_picture
from vlmtap.errors import BadRequestError
from vlmtap.request import Embeddings, Request


def sampling_params(
    request: Request, order: Order, suppressed: tuple[int, ...], only_token: int | None
) -> SamplingParams:
    sampling = request.sampling
    seed = hashlib.shake_256(f"{sampling.seed}:{request.id}".encode()).digest(4)
    return SamplingParams(
        max_tokens=max(sampling.max_new_tokens, 1),  # vLLM refuses 0, so one token is sampled and dropped.
        temperature=sampling.temperature,
        seed=int.from_bytes(seed, "little") if sampling.temperature else None,
        logit_bias=dict.fromkeys(suppressed, -100.0) or None,  # The most that vLLM allows.
        allowed_token_ids=None if only_token is None else [only_token],
        stop=list(sampling.stop),
        detokenize=sampling.max_new_tokens > 0 or bool(sampling.stop),
        output_kind=RequestOutputKind.FINAL_ONLY,
        extra_args=order_args(order),
    )


def engine_input(prompt: Prompt, family: object, key: int, run_tower: bool) -> Any:
    layout = prompt.layout
    if not prompt.images or not isinstance(family, VisionFamily):
        return tokens_input(layout.token_ids)
    items, hashes, ranges, start = [], [], [], 0
    for image, ticket in zip(prompt.images, image_tickets(key, layout.images), strict=True):
        inputs = {**image.inputs, TICKET_INPUT: ticket}
        items.append(
            MultiModalKwargsItem({name: _element(name, data, family) for name, data in inputs.items()})
        )
        # Under a name that no cache has seen, the image must go through the tower.
        hashes.append(secrets.token_hex(32) if run_tower else image.digest)
        stop = start + image.layout.count("image_embeds")
        ranges.append(_placeholder(layout.image_positions[start:stop]))
        start = stop
    return mm_input(
        layout.token_ids, MultiModalKwargsItems({"image": items}), {"image": hashes}, {"image": ranges}
    )


async def render_with_vllm(renderer: Any, request: Request, layout: Layout) -> tuple[Any, Layout]:
    """The generic path: vLLM's own processor expands the images of a model that has no family."""
    if any(isinstance(image, Embeddings) for image in request.images) or len(layout.answer_positions):
        raise BadRequestError(
            "embeddings, and supplied answers about images, need a family file for this model"
        )
    pictures = [to_picture(image) for image in request.images if not isinstance(image, Embeddings)]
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


def _element(name: str, data: torch.Tensor, family: VisionFamily) -> MultiModalFieldElem:
    if name in (*family.stacked_inputs, TICKET_INPUT, EMBEDDINGS_INPUT, FEATURES_INPUT):
        field = MultiModalBatchedField(keep_on_cpu=name in (*family.host_inputs, TICKET_INPUT))
    else:
        field = MultiModalFlatField(slices=[slice(0, len(data))])
    return MultiModalFieldElem(data=data, field=field)


def _placeholder(positions: np.ndarray) -> PlaceholderRange:
    offset, length = int(positions[0]), int(positions[-1] - positions[0]) + 1
    if length == len(positions):
        return PlaceholderRange(offset, length)
    return PlaceholderRange(offset, length, torch.from_numpy(np.isin(np.arange(length), positions - offset)))
