"""LLaVA and OpenAI conversations, as turns in which None stands for an image."""

import json
import re
from typing import Any

Turn = tuple[str, list[str | None]]

IMAGE_TOKEN = "<image>"
_ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "system": "system"}


def split_text(text: str) -> list[str | None]:
    """Cut text at each `<image>`. The line breaks beside one go, because chat templates add their own."""
    pieces = re.split(rf"(?:\r?\n)?({IMAGE_TOKEN})(?:\r?\n)?", text)
    return [None if piece == IMAGE_TOKEN else piece for piece in pieces if piece] or [""]


def parse_turns(value: Any) -> tuple[list[Turn], list[Any]]:
    """A conversation's turns, and the images that are written into it."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = json.loads(value)
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise ValueError("a conversation must be a list of {from, value} or {role, content} turns")
    turns: list[Turn] = []
    images: list[Any] = []
    for turn in value:
        speaker = turn.get("from") or turn.get("role")
        role = _ROLES.get(str(speaker).strip().lower())
        if role is None:
            raise ValueError(f"unknown speaker {speaker!r}; use one of {', '.join(_ROLES)}")
        content = turn["value"] if turn.get("value") is not None else turn.get("content")
        parts = content if isinstance(content, list) else [content]
        turns.append((role, [piece for part in parts for piece in _parse_part(part, images)]))
    return turns, images


def place_images(turns: list[Turn], count: int) -> list[Turn]:
    """Give each image a place: the marked ones, or else the start of the first user turn."""
    marked = sum(content.count(None) for _, content in turns)
    if marked == count:
        return turns
    if marked:
        raise ValueError(f"the text has {marked} {IMAGE_TOKEN} but the row has {count} image(s)")
    for index, (role, content) in enumerate(turns):
        if role == "user":
            return [*turns[:index], (role, [*[None] * count, *content]), *turns[index + 1 :]]
    raise ValueError("the conversation has no user turn to hold the image")


def _parse_part(part: Any, images: list[Any]) -> list[str | None]:
    match part:
        case {"type": "image" | "image_url"}:
            images.extend(part[key] for key in ("image", "image_url", "url", "path") if part.get(key))
            return [None]
        case (str() as text) | {"text": str() as text}:
            return split_text(text)
    raise ValueError(f"a turn must hold text or images, not {part!r:.60}")
