"""Parses and checks conversations in the formats of common training sets.

It handles images in `<img>` tags and parts written as `{type, value}`, and it refuses video, audio and
placeholders that the job cannot fill.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from vlmtap.corpus.columns.blobs import as_list
from vlmtap.corpus.file_types import is_reference
from vlmtap.types.messages import (
    Turn,
    image_in,
    parse_turns,
    role_of,
    typed_parts,
    video_in,
    with_video_place,
)

_IMAGE_TAG = re.compile(r"<img>([^<>\n]+)</img>")
_NUMBERED_IMAGE = re.compile(r"<image[ _](\d{1,2})>")
_WRITTEN_PART = re.compile(r'"type":\s*"(video|image)(?:_url)?"|"(video|image)(?:_url)?":\s*["{\[]|<img>')
_GROUNDING_MARK = re.compile(r"<ref-object>(?!.*</ref-object>)|<bbox>(?!.*</bbox>)", re.S)
_ANY_CLIP = re.compile(r"<(video|audio)>")
# In the middle of a sentence, and with no file to go with it, `<video>` is the HTML element.
_PLAIN_CLIP = re.compile(
    r"^\s*<(video|audio)>(?!.*</)|<(video|audio)>\s*$|<(video|audio)>[^\s<>]+\.\w+</", re.S
)

CLOSING_ANSWER_ADVICE = (
    "so the default tap, final:last, would come after the answer; keep that turn as a label with "
    "--answer-column none, or show it to the model and name a tap, such as --tap final:answer"
)


def unread(kind: str, where: str) -> ValueError:
    return ValueError(
        f"the row has {kind} {where}, and this job reads only images and text; "
        "videos need a corpus of their own, or --video-column, and audio is never read"
    )


def hold_only_videos(conversations: Iterable[Any]) -> bool:
    """Whether the conversations refer to video files and to no images."""
    texts = (one if isinstance(one, str) else json.dumps(one, default=repr) for one in conversations)
    return {found[1] or found[2] for text in texts for found in _WRITTEN_PART.finditer(text)} == {"video"}


def is_conversation(value: Any) -> bool:
    turns = as_list(value)
    return isinstance(turns, list) and bool(turns) and all(isinstance(x, dict) and role_of(x) for x in turns)


def ends_in_answer(value: Any) -> bool:
    turns = as_list(value)
    return is_conversation(turns) and role_of(turns[-1]) == "assistant"


def history_turns(value: Any) -> list[Any] | None:
    """Convert [question, answer] pairs or a conversation to turns. Return None for anything else."""
    items = as_list(value or [])
    if is_conversation(items):
        return list(items)
    if not isinstance(items, list) or not all(isinstance(x, list | tuple) and len(x) == 2 for x in items):
        return None
    return [
        {"role": role, "content": text}
        for pair in items
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def lift_image_tags(text: str, paths: list[Any]) -> str:
    """Replace each of Qwen-VL's `<img>path</img>` with `<image>`, and append the path to `paths`."""

    def lift(tag: re.Match[str]) -> str:
        if not is_reference(tag[1]):
            return tag[0]
        paths.append(tag[1])
        return "<image>"

    return _IMAGE_TAG.sub(lift, text) if "<img>" in text else text


def read_conversation(value: Any, of_video: bool = False) -> tuple[list[Turn], list[Any]]:
    """Return a conversation's turns and the images that it refers to, or its videos if `of_video`."""
    value = as_list(value)
    tagged: list[Any] = []

    def plain(part: Any) -> Any:
        match part:
            case str():
                return with_video_place(part) if of_video else lift_image_tags(part, tagged)
            case {"type": "video" | "video_url"} if of_video:
                return {"type": "image", "image": video_in(part) or part.get("value")}
            case {"type": "image" | "image_url"} if of_video:
                raise ValueError("the row has an image in its conversation, and this job reads videos")
            case {"type": str() as kind} if clip := re.search("video|audio", kind):
                raise unread(clip[0], "in its conversation")
            case {"type": "image" | "image_url", "value": image} if image_in(part) is None:
                return {"type": "image", "image": image}
            case {"type": "image" | "image_url"}:
                return part
            case {"text": str() as text} | {"type": "text", "value": str() as text}:
                return plain(text)
        return part

    def plain_parts(content: Any) -> list[Any] | None:
        return None if content is None else [plain(part) for part in typed_parts(content)]

    if isinstance(value, list) and all(isinstance(turn, dict) for turn in value):
        value = [turn | {key: plain_parts(turn.get(key)) for key in ("value", "content")} for turn in value]
    turns, images = parse_turns(value)
    return turns, images + tagged


def check_grounding_marks(texts: Iterable[str], has_objects: bool) -> None:
    """Refuse ms-swift's placeholders, which its trainer fills from `objects` in each model's own format."""
    for text in texts:
        for mark in _GROUNDING_MARK.findall(text):
            if has_objects or mark == "<ref-object>":
                raise ValueError(
                    f"the text has the grounding mark {mark}, which is not filled in; "
                    "write the object's name or box in its place, in the format that the model expects"
                )


def check_marks(texts: Iterable[str], image_count: int | None, has_clip: bool) -> None:
    """Refuse text that refers to an image, a video or audio that the request would lack.

    `image_count` is None if the user chose to run on text alone.
    """
    for text in texts:
        if "<" not in text:
            continue
        if mark := (_ANY_CLIP if has_clip else _PLAIN_CLIP).search(text):
            kind = mark[mark.lastindex or 1]
            raise unread(kind, f"at its <{kind}>")
        most = max(map(int, _NUMBERED_IMAGE.findall(text)), default=0)
        if image_count is not None and most > image_count:
            raise ValueError(
                f"the text refers to <image {most}> but the row has {image_count} image(s); "
                "give --image-column once for each column of images"
            )
