"""Builds an engine's request from one row. Jobs, the service, `load` and `verify` all use this."""

from collections.abc import Sequence
from typing import Any

from vlmtap.errors import BadRequestError
from vlmtap.types.messages import Turn, build_prompt, for_video
from vlmtap.types.request import Request, Video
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
    **fields: Any,
) -> Request:
    """Joins a row's text with its images, or with its one `Video`.

    `token_ids` or `turns` take the place of the prompt's text, and `answer` is a last assistant turn.
    `start` and `end` bound the video. `fields` are the other fields of `Request`, such as `taps`.
    """
    if any(isinstance(image, Video) for image in images):
        if len(images) > 1:
            raise BadRequestError("a request holds either images or one video; send the others apart")
        images = [Video(images[0].source, frame_settings.fps, frame_settings.frames, start, end)]
        prompt_settings = for_video(prompt_settings)
    prompt = token_ids or build_prompt(prompt_settings, len(images), answer, turns)
    return Request(row_id, prompt, tuple(images), **fields)
