"""A row's images and text, as its request will have them."""

import json
import math
import os
from dataclasses import dataclass
from typing import Any

from vlmtap.corpus.blobs import embedding_blobs, image_blobs
from vlmtap.corpus.columns import Columns, quoted
from vlmtap.corpus.conversations import check_marks, lift_image_tags, read_conversation, unread
from vlmtap.corpus.files import is_video, without_caption_number
from vlmtap.corpus.schema import Blob, Located, unicode_text
from vlmtap.corpus.settings import NO_COLUMN, CorpusSettings
from vlmtap.messages import Turn, parse_turns, with_video_place

_USUAL_CLIPS = ("video", "videos", "audio", "audios")


@dataclass
class RowReader:
    columns: Columns
    settings: CorpusSettings
    default_prompt: str

    def content(self, values: dict[str, Any], root: str) -> dict[str, Any]:
        """The row's fields in the one schema, or a ValueError with the cause."""
        columns = self.columns
        images = self._blobs(values, root)
        prompt, turns, written = self._question(values)
        images = images or image_blobs(written, root)
        if columns.are_videos:
            _check_one_video(images, needed=bool(self.settings.video_column))
        placed = prompt and with_video_place(prompt) if columns.are_videos and images else prompt
        self._check_nothing_is_missing(values, [("user", [placed])] if turns is None else turns, len(images))
        if not (images or prompt or turns):
            raise ValueError("the row has neither an image nor a prompt")
        if system := _text(values, columns.system):
            if turns is None:
                prompt, (turns, _) = (
                    None,
                    parse_turns(
                        [{"role": "user", "content": prompt or self.default_prompt}], columns.are_videos
                    ),
                )
            if all(role != "system" for role, _ in turns):
                turns.insert(0, ("system", [system]))
        messages = None if turns is None else json.dumps(turns)
        return {
            "images": images,
            "prompt": prompt,
            "messages": messages,
            "answer": _text(values, columns.answer),
        }

    def _question(self, values: dict[str, Any]) -> tuple[str | None, list[Turn] | None, list[Any]]:
        """The row's prompt or its turns, and the images that are written into them."""
        if conversation := values.get(self.columns.messages or ""):
            return None, *read_conversation(conversation, self.columns.are_videos)
        prompt = _text(values, self.columns.prompt)
        if template := self.columns.prompt_template:
            if template.empty_columns(values) == template.columns:
                raise ValueError(f"the row has nothing in {quoted(template.columns)}, for --prompt-template")
            prompt = unicode_text(template.fill(values))
        if self.columns.are_videos:
            return prompt, None, []
        paths: list[Any] = []
        return prompt and lift_image_tags(prompt, paths), None, paths

    def _check_nothing_is_missing(self, values: dict[str, Any], turns: list[Turn], image_count: int) -> None:
        # Video may first appear past the sample, in a file that mixes several data sets.
        clips = [
            name
            for name in (*self.columns.clips, *_USUAL_CLIPS)
            if name in values and _is_filled(values[name]) and name not in self.columns.images
        ]
        asked = [part for role, parts in turns if role == "user" for part in parts if part]
        text_alone = self.settings.image_column == (NO_COLUMN,)
        if clips and not text_alone:
            # Beside an image, `video` says which video it is a frame of. A list is more of the question.
            listed = [name for name in clips if asked and isinstance(values[name], list)]
            if not image_count or (listed and not self.settings.image_column):
                raise unread("video or audio", f"in the column {(listed or clips)[0]!r}")
        check_marks(asked, None if text_alone else image_count, bool(clips))

    def _blobs(self, values: dict[str, Any], root: str) -> list[Blob]:
        value = self.columns.media_value(values)
        if self.columns.embeddings:
            return embedding_blobs(value, root, self.settings.embeddings_stage)
        if template := self.columns.image_template:
            if value is None:
                raise ValueError(
                    f"the row has nothing in {quoted(template.empty_columns(values))}, for --image-template"
                )
            value = without_caption_number(value)
        return image_blobs(value, root)


def _check_one_video(files: list[Blob], needed: bool) -> None:
    """Where the column was named, the corpus may have images too, without which a row must not run."""
    if needed and not files:
        raise ValueError("the row has no video")
    if len(files) > 1 and any(is_video(os.fsdecode(file.get("location", b""))) for file in files):
        raise ValueError("the row has several videos, and a request holds one")


def _is_filled(value: Any) -> bool:
    return isinstance(value, str | bytes | list | dict | Located) and bool(value)


def _text(values: dict[str, Any], column: str | None) -> str | None:
    value = values.get(column or "")
    if value is None or value == "" or (isinstance(value, float) and math.isnan(value)):
        return None
    if not isinstance(value, str | int | float):
        raise ValueError(f"the column {column!r} must hold text, not {value!r:.60}")
    return unicode_text(str(value))
