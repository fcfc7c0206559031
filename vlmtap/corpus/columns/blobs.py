"""Converts a cell of an image or embeddings column to `Blob`s, without fetching anything."""

import ast
import base64
import json
import os
import re
from contextlib import suppress
from typing import Any

import numpy as np
import PIL.Image

from vlmtap.corpus.schema import Blob, BlobValue
from vlmtap.io.documents import split_page
from vlmtap.io.images import to_file
from vlmtap.io.locations import resolve

# How JPEG, PNG, GIF, WebP, PDF and TIFF files start in base64, in its standard and its URL-safe alphabet.
_BASE64_STARTS = ("/9j/", "_9j_", "iVBORw0KGgo", "R0lGOD", "UklGR", "JVBERi0", "SUkqA", "TU0AK")
_WRONG_PAGE = re.compile(r"\.(pdf|tiff?)#page=(.*)", re.IGNORECASE)


def is_inline(text: str) -> bool:
    """Whether the text is an image in base64 or a data URL, rather than a path."""
    return text.startswith("data:") or (
        text.startswith(_BASE64_STARTS) and len(text) > 40 and "." not in text
    )


def as_list(value: Any) -> Any:
    """Parse a list that is written as JSON or Python text, as in a CSV file. Return other values as is."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def parse_list_cell(value: Any) -> Any:
    """Parse a cell that lists several images. Other text that starts with a bracket is a file name."""
    return as_list(value) if isinstance(value, str) and value.startswith(("['", '["')) else value


def image_blobs(value: Any, root: str) -> list[Blob]:
    match value:
        case str() if "#" in value[-100:] and (named := split_page(value.rstrip()))[1] is not None:
            return [{**blob, "page": named[1]} for blob in image_blobs(named[0], root)]
        case str() if "#" in value[-100:] and (wrong := _WRONG_PAGE.search(value[-100:])):
            raise ValueError(f"the page must be a whole number, as in #page=3, not {wrong[2]!r}")
        case str() if is_inline(value):
            # This reads both alphabets. URL-safe writers often drop the padding, and extra is ignored.
            return [{"data": base64.urlsafe_b64decode(value.rpartition(",")[2] + "==")}]
        case str():
            return [{"location": os.fsencode(resolve(root, value.strip()))}] if value.strip() else []
        case None:
            return []
        case BlobValue():
            return [value.blob]
        case bytes():
            return [{"data": value}]
        case PIL.Image.Image():
            return [{"data": to_file(value)}]
        case {"bytes": bytes() as data}:
            return [{"data": data}]
        case {"path": str() as reference} | {"url": str() as reference}:
            return image_blobs(reference, root)
        case {"bytes": None, "path": None}:
            return []
        case np.ndarray():
            return [_array_blob(pixels) for pixels in (value if value.ndim == 4 else [value])]
        case list():
            return [blob for item in value for blob in image_blobs(item, root)]
    raise ValueError(f"an image must be a path, a URL, bytes or pixels, not {value!r:.60}")


def embedding_blobs(value: Any, root: str, stage: str) -> list[Blob]:
    blobs: list[Blob]
    match value:
        case str() if value.lstrip().startswith("[["):
            return embedding_blobs(json.loads(value), root, stage)
        case np.ndarray() | [list() | np.ndarray() | int() | float(), *_]:
            blobs = [_array_blob(_as_floats(value))]
        case _:
            blobs = image_blobs(value, root)
    return [{"embeddings": stage, **blob} for blob in blobs]


def _as_floats(value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError("the embeddings' rows differ in length") from None
    if array.dtype.kind not in "fi":
        raise ValueError("the embeddings hold something other than numbers")
    return array if array.dtype in (np.float16, np.float32) else array.astype(np.float32)


def _array_blob(array: np.ndarray) -> Blob:
    if array.dtype.hasobject:
        raise ValueError("an array must hold numbers, not Python objects")
    return {"data": array.tobytes(), "dtype": array.dtype.name, "shape": list(array.shape)}
