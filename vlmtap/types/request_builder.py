"""Builds an engine's request from one row. Jobs, the service, `load` and `verify` all use this."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vlmtap.errors import BadRequestError
from vlmtap.io.documents import split_page
from vlmtap.types.messages import Turn, build_prompt, for_video
from vlmtap.types.request import ImageFile, Page, Request, Video
from vlmtap.types.settings import FrameSettings, PromptSettings


def make_request(
    row_id: str,
    images: Sequence[Any],
    prompt_settings: PromptSettings,
    frame_settings: FrameSettings,
    *,
    turns: Sequence[Turn] | None = None,
    answer: str | None = None,
    token_ids: list[int] | None = None,
    start: float | None = None,
    end: float | None = None,
    page: int | None = None,
    dpi: int | None = None,
    **fields: Any,
) -> Request:
    """Joins a row's text with its images, or with its one `Video`.

    `token_ids` or `turns` take the place of the prompt's text, and `answer` is a last assistant turn.
    `start` and `end` bound the video. `page` and `dpi` apply to each file that does not name its own.
    `fields` are the other fields of `Request`, such as `taps`.
    """
    if any(isinstance(image, Video) for image in images):
        if len(images) > 1:
            raise BadRequestError("a request holds either images or one video; send the others apart")
        images = [Video(images[0].source, frame_settings.fps, frame_settings.frames, start, end)]
        prompt_settings = for_video(prompt_settings)
    images = [as_page(image, page, dpi) for image in images]
    if page is not None and not any(isinstance(image, Page) for image in images):
        raise BadRequestError("page chooses a page of a PDF or a TIFF, and the request has no file; drop it")
    prompt = token_ids or build_prompt(prompt_settings, len(images), answer, turns)
    return Request(row_id, prompt, tuple(images), **fields)


def as_page(image: Any, page: int | None = None, dpi: int | None = None) -> Any:
    """Wrap a file in a `Page` if a page or a dpi is given for it. Return any other image as it is."""
    if isinstance(image, Page):
        return replace(image, dpi=image.dpi or dpi)
    if isinstance(image, str | os.PathLike):
        file, number = split_page(os.fspath(image))
        if number is not None:
            return Page(file if isinstance(image, str) else os.path.abspath(file), number, dpi)
    is_file = isinstance(image, str | os.PathLike | bytes | ImageFile)
    return Page(image, page, dpi) if is_file and (page or dpi) else image
