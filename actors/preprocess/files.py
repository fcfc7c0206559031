"""Fetches a request's image and video files, and decodes images."""

import numpy as np
import PIL.Image

from vlmtap.errors import BadRequestError, VlmtapError, failing_at
from vlmtap.io.credentials import redact
from vlmtap.io.fetch import fetch
from vlmtap.io.images import decode_picture
from vlmtap.types.request import Embeddings, Image, ImageFile, Video


def fetch_media(image: Image) -> np.ndarray | bytes | Embeddings | Video:
    if isinstance(image, Video):
        return image.mapped(fetch_media)
    if not isinstance(image, ImageFile):
        return image
    with failing_at("read"):
        try:
            return fetch(image.blob)
        except BadRequestError:
            raise
        except (VlmtapError, ValueError) as error:
            raise BadRequestError(redact(str(error))) from None


def to_picture(image: np.ndarray | bytes, white_level: int | None = None) -> PIL.Image.Image:
    """Return a PIL image. Given a thin array, a processor may mistake its rows for channels."""
    if isinstance(image, bytes):
        with failing_at("decode"):
            return decode_picture(image, white_level)
    if image.ndim != 3 or image.shape[2] != 3 or image.dtype != np.uint8 or not image.size:
        raise BadRequestError(
            f"pixels must be uint8 [height, width, 3], not {image.dtype} {list(image.shape)}"
        )
    return PIL.Image.fromarray(image)
