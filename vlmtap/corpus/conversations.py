"""A row's text in the spellings of training sets: images in tags, parts as {type, value}, video and audio."""

import json
import re
from collections.abc import Iterable
from typing import Any

from vlmtap.corpus.files import is_reference
from vlmtap.messages import Turn, image_in, parse_turns, video_in, with_video_place

_IMAGE_TAG = re.compile(r"<img>([^<>\n]+)</img>")
_NUMBERED_IMAGE = re.compile(r"<image[ _](\d{1,2})>")
_WRITTEN_PART = re.compile(r'"type":\s*"(video|image)(_url)?"|<img>')
_ANY_CLIP = re.compile(r"<(video|audio)>")
# In the middle of a sentence, and with no file to go with it, `<video>` is the HTML element.
_PLAIN_CLIP = re.compile(
    r"^\s*<(video|audio)>(?!.*</)|<(video|audio)>\s*$|<(video|audio)>[^\s<>]+\.\w+</", re.S
)


def unread(kind: str, where: str) -> ValueError:
    return ValueError(
        f"the row has {kind} {where}, and this job reads only images and text; "
        "videos need a corpus of their own, or --video-column, and audio is never read"
    )


def hold_only_videos(conversations: Iterable[Any]) -> bool:
    """Whether video files are written into them, and no images."""
    texts = (one if isinstance(one, str) else json.dumps(one, default=repr) for one in conversations)
    return {found[1] for text in texts for found in _WRITTEN_PART.finditer(text)} == {"video"}


def lift_image_tags(text: str, paths: list[Any]) -> str:
    """Put `<image>` for each of Qwen-VL's `<img>path</img>`, and add the path to `paths`."""

    def lift(tag: re.Match[str]) -> str:
        if not is_reference(tag[1]):
            return tag[0]
        paths.append(tag[1])
        return "<image>"

    return _IMAGE_TAG.sub(lift, text) if "<img>" in text else text


def read_conversation(value: Any, of_video: bool = False) -> tuple[list[Turn], list[Any]]:
    """The turns, and the images that are written into them. With `of_video`, the videos."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = json.loads(value)
    tagged: list[Any] = []

    def plain(part: Any) -> Any:
        match part:
            case str():
                return with_video_place(part) if of_video else lift_image_tags(part, tagged)
            case list():
                return [plain(item) for item in part]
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

    if isinstance(value, list) and all(isinstance(turn, dict) for turn in value):
        value = [turn | {key: plain(turn.get(key)) for key in ("value", "content")} for turn in value]
    turns, images = parse_turns(value)
    return turns, images + tagged


def check_marks(texts: Iterable[str], image_count: int | None, has_clip: bool) -> None:
    """Refuse a question about something that the request would lack. None images is text alone, by choice."""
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
