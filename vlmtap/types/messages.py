"""Builds a prompt from a user's text or conversation. Every route uses these functions."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from vlmtap.errors import BadRequestError
from vlmtap.types.request import ImageSlot, Message, Prefill, Prompt, Video
from vlmtap.types.settings import PromptSettings

Turn = tuple[str, list[str | None]]
"""A role and its content, in which None marks an image. Stores record digests of this form."""

_IMAGE_TOKEN = "<image>"
_IMAGE_OPTIONS = ("max_pixels", "min_pixels", "resized_height", "resized_width")
_VIDEO_OPTIONS = (
    *("video_start", "video_end", "fps", "sample_fps", "nframes", "num_frames", "min_frames", "max_frames"),
    *("total_pixels", *_IMAGE_OPTIONS),
)
_PART_TYPES = ("image", "image_url", "video", "video_url", "audio", "audio_url", "text")
_ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "system": "system"}
_ROLES |= {"query": "query", "document": "document"}  # The two turns of a reranker's pair.


def build_prompt(
    prompt_settings: PromptSettings,
    image_count: int,
    answer: str | None = None,
    turns: Sequence[Turn] | None = None,
) -> Prompt:
    """Return the messages, or the raw text, for a request with `image_count` images.

    `turns`, if given, replace the prompt's text. `answer` is appended as a last assistant turn.
    """
    if turns is None and prompt_settings.raw_prompt:
        return prompt_settings.prompt + (answer or "")
    turns = [("user", _split_text(prompt_settings.prompt))] if turns is None else list(turns)
    if prompt_settings.system is not None and all(role != "system" for role, _ in turns):
        turns.insert(0, ("system", [prompt_settings.system]))
    if answer is not None:
        turns.append(("assistant", [answer]))
    placed: list[Any] = _place_images(turns, image_count)
    messages = [
        Message(role, tuple(ImageSlot() if part is None else part for part in parts))
        for role, parts in placed
    ]
    if prompt_settings.prefill is not None:
        if messages and messages[-1].role == "assistant":
            raise BadRequestError("prefill opens an answer, but the last turn is one already; drop either")
        messages.append(Prefill("assistant", (prompt_settings.prefill,)))
    return tuple(messages)


def with_video_place(text: str) -> str:
    """Replace `<video>` with `<image>`.

    Call it only for a request with a video; elsewhere it is plain text.
    """
    return text.replace("<video>", _IMAGE_TOKEN)


def for_video(prompt_settings: PromptSettings) -> PromptSettings:
    """Return the settings with `with_video_place` applied to the prompt, unless that is raw."""
    text = prompt_settings.prompt if prompt_settings.raw_prompt else with_video_place(prompt_settings.prompt)
    return prompt_settings.model_copy(update={"prompt": text})


def parse_turns(
    value: Any, has_video: bool = False, text_marks_images: bool = True
) -> tuple[list[Turn], list[Any]]:
    """Parse a conversation in the format of LLaVA, OpenAI or transformers.

    Return its turns, and for each image placeholder the image that is written there, or None.
    """
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = json.loads(value)
    if not isinstance(value, list | tuple) or not all(isinstance(turn, dict) for turn in value):
        raise BadRequestError("a conversation must be a list of {from, value} or {role, content} turns")
    turns: list[Turn] = []
    images: list[Any] = []
    for turn in value:
        if (role := role_of(turn)) is None:
            speaker = turn.get("from") or turn.get("role")
            raise BadRequestError(f"unknown speaker {speaker!r}; use one of {', '.join(_ROLES)}")
        content = turn["value"] if turn.get("value") is not None else turn.get("content")
        parts = typed_parts(content)
        pieces = (_parse_part(part, images, has_video, text_marks_images) for part in parts)
        turns.append((role, [piece for some in pieces for piece in some]))
    return turns, images


def role_of(turn: Mapping[str, Any]) -> str | None:
    return _ROLES.get(str(turn.get("from") or turn.get("role")).strip().lower())


def typed_parts(content: Any) -> list[Any]:
    """Return a turn's content as a list of parts.

    A part such as `{"image": ...}` gets its key as its type.
    """
    parts = []
    for part in content if isinstance(content, list | tuple) else [content]:
        is_untyped = isinstance(part, Mapping) and part.get("type") is None
        keys = [key for key in part if key in _PART_TYPES and part[key] is not None] if is_untyped else []
        rest = {key: value for key, value in part.items() if key not in _PART_TYPES} if keys else {}
        parts += [{**rest, "type": key, key: part[key]} for key in keys] or [part]
    return parts


def image_in(part: Mapping[str, Any]) -> Any:
    """The image that is written into a part of a message, or None."""
    if options := [key for key in _IMAGE_OPTIONS if part.get(key) is not None]:
        raise BadRequestError(
            f"an image part's {options[0]} is not read; drop it, and resize the image or set the size "
            "of all images with --processor-arg"
        )
    for key in ("image", "image_url", "url", "path", "base64"):
        value = part.get(key)
        if key == "image_url" and isinstance(value, Mapping) and "url" in value:
            value = value["url"]
        if isinstance(value, str) and key == "base64" and not value.startswith("data:"):
            value = value and f"data:;base64,{value}"
        if value is not None and not (isinstance(value, str) and not value):
            return value
    return None


def video_in(part: Mapping[str, Any]) -> Any:
    """The video that is written into a part of a message, or None."""
    if options := [key for key in _VIDEO_OPTIONS if part.get(key) is not None]:
        raise BadRequestError(
            f"a video part's {options[0]} is not read; drop it, and give fps or frames beside the prompt"
        )
    found = (part.get(key) for key in ("video", "video_url", "url", "path"))
    value = next((value for value in found if value is not None), None)
    return value.get("url") if isinstance(value, Mapping) else value


def _split_text(text: str) -> list[str | None]:
    """Split text at each `<image>`. Line breaks beside one are dropped, since templates add their own."""
    pieces = re.split(rf"(?:\r?\n)?({_IMAGE_TOKEN})(?:\r?\n)?", text)
    return [None if piece == _IMAGE_TOKEN else piece for piece in pieces if piece] or [""]


def _place_images(turns: list[Turn], count: int) -> list[Turn]:
    """Check the number of image placeholders. If there are none, put them first in the first user turn."""
    marked = sum(content.count(None) for _, content in turns)
    if marked == count:
        return turns
    if marked:
        raise BadRequestError(f"the text has {marked} {_IMAGE_TOKEN} but the row has {count} image(s)")
    for index, (role, content) in enumerate(turns):
        if role in ("user", "document"):
            return [*turns[:index], (role, [*[None] * count, *content]), *turns[index + 1 :]]
    raise BadRequestError("the conversation has no user turn to hold the image")


def _parse_part(part: Any, images: list[Any], has_video: bool, text_marks_images: bool) -> list[str | None]:
    match part:
        case {"type": "image" | "image_url"}:
            images.append(image_in(part))
            return [None]
        case {"type": "video" | "video_url"}:
            images.append(None if (source := video_in(part)) is None else Video(source))
            return [None]
        case (str() as text) | {"text": str() as text}:
            if not text_marks_images:
                return [text]
            pieces = _split_text(with_video_place(text) if has_video else text)
            images += [None] * pieces.count(None)
            return pieces
    raise BadRequestError(f"a turn must hold text, images or a video, not {part!r:.60}")
