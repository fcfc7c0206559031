"""`RowReader`, which extracts and checks one row's images and text."""

import json
import math
import os
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from vlmtap.corpus.columns.blobs import embedding_blobs, image_blobs
from vlmtap.corpus.columns.conversations import (
    CLOSING_ANSWER_ADVICE,
    check_grounding_marks,
    check_marks,
    history_turns,
    lift_image_tags,
    read_conversation,
    unread,
)
from vlmtap.corpus.columns.roles import Columns, quoted
from vlmtap.corpus.file_types import is_video, without_caption_number
from vlmtap.corpus.schema import Blob, BlobValue, unicode_text
from vlmtap.corpus.settings import NO_COLUMN, CorpusSettings
from vlmtap.types.messages import Turn, parse_turns, with_video_place

USUAL_CLIPS = ("video", "videos", "audio", "audios")
GROUNDED_OBJECTS = "objects"


@dataclass
class RowReader:
    columns: Columns
    settings: CorpusSettings
    default_prompt: str

    def content(self, values: dict[str, Any], root: str) -> dict[str, Any]:
        """Return the row's `ROW_SCHEMA` fields and its `label`. Raise ValueError if the row must fail."""
        columns = self.columns
        images = self._blobs(values, root)
        history, written_before = self._history(values)
        prompt, turns, written = self._question(values)
        turns, label = self._without_label(turns)
        answer = _text(values, columns.answer)
        images = images or image_blobs(written_before + written, root)
        if columns.are_videos:
            _check_one_video(images, needed=bool(self.settings.video_column))

        placed = prompt and with_video_place(prompt) if columns.are_videos and images else prompt
        said = [*history, *(turns or [("user", [placed])]), ("assistant", [answer])]
        self._check_nothing_is_missing(values, said, len(images))
        if not (images or prompt or turns):
            raise ValueError("the row has neither an image nor a prompt")
        if columns.needs_text and not (prompt or turns):
            role = "messages" if columns.messages else "prompt"
            name = getattr(columns, role)
            raise ValueError(
                f"the row has nothing in {name!r}; fill it in, or give such rows a prompt with "
                f"--{role}-column {name!r} --prompt TEXT"
            )

        system = _text(values, columns.system)
        if system or history:
            asked = [{"role": "user", "content": prompt or self.default_prompt}]
            prompt, turns = None, history + (turns or parse_turns(asked, columns.are_videos)[0])
            if system and all(role != "system" for role, _ in turns):
                turns.insert(0, ("system", [system]))
        return {
            "images": images,
            "prompt": prompt,
            "messages": None if turns is None else json.dumps(turns),
            "answer": answer,
            "label": label,
            **self._bounds(values),
        }

    def _question(self, values: dict[str, Any]) -> tuple[str | None, list[Turn] | None, list[Any]]:
        """Return the row's prompt or its turns, and the images that they refer to."""
        if conversation := values.get(self.columns.messages or ""):
            turns, written = read_conversation(conversation, self.columns.are_videos)
            return None, turns or None, written
        prompt = _text(values, self.columns.prompt)
        if template := self.columns.prompt_template:
            if template.empty_columns(values) == template.columns:
                raise ValueError(f"the row has nothing in {quoted(template.columns)}, for --prompt-template")
            prompt = unicode_text(template.fill(values))
        elif prompt and prompt.isspace():
            prompt = None
        if self.columns.are_videos:
            return prompt, None, []
        paths: list[Any] = []
        return prompt and lift_image_tags(prompt, paths), None, paths

    def _history(self, values: dict[str, Any]) -> tuple[list[Turn], list[Any]]:
        """Return the turns before the question, and the images that they refer to."""
        if self.columns.history is None:
            return [], []
        if (turns := history_turns(values.get(self.columns.history))) is None:
            raise ValueError(
                f"the column {self.columns.history!r} must hold [question, answer] pairs or a conversation"
            )
        return read_conversation(turns, self.columns.are_videos)

    def _without_label(self, turns: list[Turn] | None) -> tuple[list[Turn] | None, str | None]:
        """Takes a closing assistant turn off the conversation, if the user said that it is a label."""
        if turns and turns[-1][0] == "assistant":
            if self.columns.refuses_closing_answer:
                raise ValueError(f"the conversation ends in an assistant turn, {CLOSING_ANSWER_ADVICE}")
            if self.columns.label:
                return turns[:-1] or None, unicode_text("".join(filter(None, turns[-1][1])))
        return turns, None

    def _bounds(self, values: dict[str, Any]) -> dict[str, float | None]:
        start, end = _seconds(values, self.columns.start), _seconds(values, self.columns.end)
        if end is not None and end <= (start or 0):
            raise ValueError(f"the clip ends at {end:g} s, which is not after its start at {start or 0:g} s")
        return {"start": start, "end": end}

    def _check_nothing_is_missing(self, values: dict[str, Any], turns: list[Turn], image_count: int) -> None:
        # Video may first appear past the sample, in a file that mixes several data sets.
        clips = [
            name
            for name in (*self.columns.clips, *USUAL_CLIPS)
            if name in values and _is_filled(values[name]) and name not in self.columns.images
        ]
        asked = [part for role, parts in turns if role == "user" for part in parts if part]
        text_alone = self.settings.image_column == (NO_COLUMN,)
        if clips and not text_alone:
            # Beside an image, a single `video` only names the frame's source. A list of videos is part of the
            # question.
            listed = [name for name in clips if asked and isinstance(values[name], list)]
            if not image_count or (listed and not self.settings.image_column):
                raise unread("video or audio", f"in the column {(listed or clips)[0]!r}")
        check_marks(asked, None if text_alone else image_count, bool(clips))
        texts = (part for _, parts in turns for part in parts if part)
        check_grounding_marks(texts, _is_filled(values.get(GROUNDED_OBJECTS)))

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
    """Refuse a row with several videos, or with none if one is `needed`.

    It is needed if the user named the video column: a row of images would otherwise run without them.
    """
    if needed and not files:
        raise ValueError("the row has no video")
    if len(files) > 1 and any(is_video(os.fsdecode(file.get("location", b""))) for file in files):
        raise ValueError("the row has several videos, and a request holds one")


def _is_filled(value: Any) -> bool:
    return isinstance(value, str | bytes | list | dict | BlobValue) and bool(value)


def _seconds(values: dict[str, Any], column: str | None) -> float | None:
    if (text := _text(values, column)) is None:
        return None
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise ValueError(f"the column {column!r} must hold seconds, such as 12.5, not {text!r:.60}")
    return seconds


def _text(values: dict[str, Any], column: str | None) -> str | None:
    value = values.get(column or "")
    if value is None or value == "" or (isinstance(value, float) and math.isnan(value)):
        return None
    if not isinstance(value, str | int | float | Decimal):
        raise ValueError(f"the column {column!r} must hold text, not {value!r:.60}")
    return unicode_text(str(value))
