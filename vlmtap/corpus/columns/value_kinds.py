"""Heuristics that tell whether a value looks like a question, a keyword, a path or an image."""

import re
from typing import Any

import numpy as np
import PIL.Image

from vlmtap.corpus.columns.blobs import is_inline, parse_list_cell
from vlmtap.corpus.columns.roles import KEY, FirstRows
from vlmtap.corpus.file_types import is_pdf_name, is_reference, is_video
from vlmtap.corpus.schema import BlobValue
from vlmtap.io.images import is_pdf

VALUES_JUDGED = 20

_VIDEO_START = re.compile(rb"....ftyp(iso|mp4|qt|avc|M4V)|RIFF....AVI |\x1a\x45\xdf\xa3", re.S)


def holding_images(sample: FirstRows) -> list[str]:
    """Return the columns that hold image data, rather than paths."""
    return [
        name
        for name, values in first_items(sample).items()
        # An archive's reader calls the column `video` if its blobs are videos.
        if any(
            holds_image(value) and not (name == "video" and isinstance(value, BlobValue)) for value in values
        )
    ]


def is_question(text: str) -> bool:
    return "<image>" in text or (
        re.search("[?\uff1f\u061f](\\s|$)", text) is not None and not is_reference(text)
    )


def ends_in_question(text: str) -> bool:
    """Whether the text ends in a question. An article may contain one, but seldom ends in one."""
    return is_question(text.rstrip()[-1:])


def is_keyword(text: str) -> bool:
    return len(text.split()) < 3 and not is_sentence(text)


def is_sentence(text: str) -> bool:
    return len(text.split()) > 3 or text.rstrip().endswith((".", "!", ":", "\u3002"))


def first_items(sample: FirstRows) -> dict[str, list[Any]]:
    return {
        name: [*map(first_item, values[:VALUES_JUDGED])] for name, values in sample.items() if name != KEY
    }


def first_item(value: Any) -> Any:
    value = parse_list_cell(value)
    return value[0] if isinstance(value, list) and value else value


def is_path(value: Any) -> bool:
    return isinstance(first := first_item(value), str) and not is_inline(first)


def holds_pdf(value: Any) -> bool:
    """Whether a value is a PDF's path, URL or content."""
    if isinstance(value, dict):
        return holds_pdf(value.get("bytes") or value.get("path"))
    if isinstance(value, str):
        return is_pdf_name(value.strip()) or value.startswith(("data:application/pdf", "JVBERi0"))
    return isinstance(value, bytes) and is_pdf(value)


def holds_video(value: Any) -> bool:
    if isinstance(value, dict):
        return is_video(str(value.get("path"))) or holds_video(value.get("bytes"))
    if isinstance(value, str):
        return value.startswith("data:video/")
    return isinstance(value, bytes) and _VIDEO_START.match(value) is not None


def holds_image(value: Any) -> bool:
    if holds_video(value):
        return False
    if isinstance(value, np.ndarray):
        return value.dtype == np.uint8 and value.ndim > 1
    if isinstance(value, dict):
        return "bytes" in value and "path" in value
    if isinstance(value, bytes):
        return value.startswith((b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF", b"II*\0", b"MM\0*", b"%PDF-"))
    return isinstance(value, BlobValue | PIL.Image.Image) or (isinstance(value, str) and is_inline(value))
