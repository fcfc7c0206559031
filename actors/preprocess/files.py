"""Fetches a request's image and video files, and decodes images."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import blake3
import numpy as np
import PIL.Image

from vlmtap.actors.preprocess.documents import DocumentCache, FetchedDocument, draw_page
from vlmtap.errors import BadRequestError, VlmtapError, failing_at
from vlmtap.io.credentials import redact
from vlmtap.io.documents import has_pages
from vlmtap.io.fetch import fetch
from vlmtap.io.images import decode_picture
from vlmtap.types.request import Embeddings, Image, ImageFile, Page, Video

_documents = DocumentCache()


def fetch_media(image: Image) -> np.ndarray | bytes | Embeddings | Video | Page:
    """Return an image with its file's content. A PDF, or a TIFF of several pages, comes back as a `Page`."""
    if isinstance(image, Video):
        return image.mapped(_fetch_file)
    page = image if isinstance(image, Page) else Page(image)
    if page.file_digest:
        return page
    if page.number is not None and isinstance(page.source, ImageFile):
        return fetch_document(page.source, _documents).page(page)
    data = _fetch_file(page.source)
    if isinstance(data, bytes) and (page.number is not None or has_pages(data)):
        return replace(page, source=data, file_digest=blake3.blake3(data).hexdigest())
    return data


def fetch_document(file: ImageFile, cache: DocumentCache) -> FetchedDocument:
    with _reading():
        return cache.get(file)


def _fetch_file(image: Any) -> Any:
    with _reading():
        return fetch(image.blob) if isinstance(image, ImageFile) else image


@contextmanager
def _reading() -> Iterator[None]:
    with failing_at("read"):
        try:
            yield
        except BadRequestError:
            raise
        except (VlmtapError, ValueError) as error:
            raise BadRequestError(redact(str(error))) from None


def to_picture(
    image: np.ndarray | bytes | Page, white_level: int | None = None, side: int | None = None
) -> PIL.Image.Image:
    """Return a PIL image. Given a thin array, a processor may mistake its rows for channels.

    `side` is the shorter side of a PDF's page that has no dpi.
    """
    if isinstance(image, Page):
        return draw_page(image, side, white_level)
    if isinstance(image, bytes):
        with failing_at("decode"):
            return decode_picture(image, white_level)
    if image.ndim != 3 or image.shape[2] != 3 or image.dtype != np.uint8 or not image.size:
        raise BadRequestError(
            f"pixels must be uint8 [height, width, 3], not {image.dtype} {list(image.shape)}"
        )
    return PIL.Image.fromarray(image)
