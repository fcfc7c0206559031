"""Turns the keywords of `extract`, or a row of `map`, into a request with its images loaded."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import PIL.Image
import torch

from vlmtap.client import listed_images
from vlmtap.corpus.columns.blobs import image_blobs
from vlmtap.errors import BadRequestError, RequestError, UsageError, VlmtapError
from vlmtap.io.images import array_to_image, picture_to_image
from vlmtap.types.engine_info import EngineInfo
from vlmtap.types.request import Embeddings, Image, ImageFile, Page, Request, Video
from vlmtap.types.request_fields import RequestFields
from vlmtap.types.settings import validate

_KEYWORDS = {"image", *RequestFields.model_fields}
_TEXTS = {"prompt", "messages", "prompt_token_ids"}
_IMAGES = {"image", "images", "video"}


def row_fields(row: Any, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Merges a row of `map` with the defaults. Its own text and images, in any form, replace theirs."""
    if not isinstance(row, Mapping):
        row = {"images" if isinstance(row, list | tuple) else "image": row}
        if row.get("image", ()) is None:
            raise BadRequestError("the row is None; give an image, or a dict of extract's keywords")
    if unknown := {*row, *defaults} - _KEYWORDS:
        known = ", ".join(sorted(_KEYWORDS))
        raise BadRequestError(f"unknown keyword {min(map(str, unknown))!r}; use {known}")
    own = {name: value for name, value in row.items() if value is not None}
    if isinstance(own.get("prompt"), str) and not own["prompt"].strip():
        # As in a corpus, a blank prompt is missing data, which only the caller's own text may replace.
        del own["prompt"]
        if _TEXTS.isdisjoint({*own, *defaults}):
            raise BadRequestError(
                "its prompt is empty; fill it in, or give such rows a prompt with map(rows, prompt=TEXT), "
                "where '' sends the images alone"
            )
    if isinstance(own.get("id"), int | np.integer):
        own["id"] = str(own["id"])
    replaced = {name for group in (_TEXTS, _IMAGES) if group & own.keys() for name in group}
    if own.keys() & {"fps", "frames"}:
        replaced |= {"fps", "frames"}
    if own.keys() & {"start", "end"}:
        replaced |= {"start", "end"}
    if "messages" in own:
        replaced.add("raw_prompt")
    return {name: value for name, value in defaults.items() if name not in replaced} | own


def build_request(fields: Mapping[str, Any], info: EngineInfo) -> Request:
    """Pixels are copied now, since the caller may reuse or close them before the engine gets there."""
    given = {name: value for name, value in fields.items() if value is not None}
    try:
        given["images"] = tuple(listed_images(given.pop("image", None), given.get("images", ())))
        request, images = validate(RequestFields, given).to_request(info)
    except (UsageError, TypeError) as error:
        raise BadRequestError(str(error)) from None
    return replace(request, images=tuple(map(_copy, images)))


def _copy(image: object) -> Image:
    match image:
        case bytes():
            return image
        case str():
            return _locate(image)
        case os.PathLike():
            return _locate(os.path.abspath(image))
        case PIL.Image.Image():
            return picture_to_image(image)
        case np.ndarray():
            return array_to_image(image)
        case Video() | Page():
            return image.mapped(_copy)
        case Embeddings():
            return replace(image, values=torch.as_tensor(image.values).detach().clone())
    kind = type(image).__name__
    raise BadRequestError(f"an image is a path, bytes, a PIL image, a NumPy array or Embeddings, not {kind}")


def _locate(reference: str) -> bytes | ImageFile:
    try:
        if not (blobs := image_blobs(os.path.expanduser(reference), os.getcwd())):
            raise BadRequestError("the image's path is empty")
        if "page" in blobs[0]:
            raise BadRequestError("a video's frames cannot be pages; send the pages as images")
        return blobs[0]["data"] if "data" in blobs[0] else ImageFile(blobs[0])
    except RequestError:
        raise
    except (VlmtapError, ValueError) as error:
        raise BadRequestError(str(error)) from None
