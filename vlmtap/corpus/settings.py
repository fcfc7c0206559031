"""`CorpusSettings`: the options that override what is guessed about a corpus."""

import io
from typing import Any, Literal, Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from vlmtap.corpus.answer_use import AnswerUse
from vlmtap.corpus.templates import Template
from vlmtap.io.documents import page_range
from vlmtap.types.settings import RenderSettings

NO_COLUMN = "none"

_MUTUALLY_EXCLUSIVE = (
    ("image_column", "embeddings_column", "image_template"),
    ("image_column", "embeddings_column", "video_column"),
    ("video_column", "image_template"),
    ("prompt_column", "prompt_template"),
    ("messages_column", "prompt_template"),
)


class CorpusSettings(RenderSettings):
    """The roles of a corpus's columns. Each is guessed unless named, and `none` switches the guess off."""

    id_column: str | None = Field(None, description="the column that names each row")
    image_column: tuple[str, ...] = Field((), description="a column of image paths, URLs, bytes or pixels")
    image_template: str | None = Field(
        None, description="each image's path, with columns in braces, such as val/{image_id:012}.jpg"
    )
    video_column: str | None = Field(None, description="a column of video paths, URLs or bytes, or none")
    prompt_column: str | None = Field(None, description="the column of prompts, or none to use --prompt")
    prompt_template: str | None = Field(
        None, description="each row's prompt, with columns in braces, such as '{question} A: {A} B: {B}'"
    )
    system_column: str | None = Field(None, description="the column of system messages, or none")
    messages_column: str | None = Field(None, description="the column of conversations, or none")
    history_column: str | None = Field(None, description="the column of turns before the prompt, or none")
    answer_column: str | None = Field(
        None, description="the column of answers to append to the prompt, or none to keep them as labels"
    )
    start_column: str | None = Field(None, description="the column of seconds at which clips start, or none")
    end_column: str | None = Field(None, description="the column of seconds at which clips end, or none")
    embeddings_column: str | None = Field(None, description="a column of image embeddings, instead of images")
    embeddings_stage: Literal["auto", "before_projector", "after_projector"] = Field(
        "auto", description="where the embeddings enter the model; auto goes by their width"
    )
    image_root: str | None = Field(None, description="the folder that relative image paths start from")
    number_rows: bool = Field(False, description="use FILE:N as ids, for a corpus whose own ids repeat")
    encoding: str | None = Field(
        None, description="a manifest's encoding, if it is not UTF-8 and has no byte-order mark"
    )
    pages: str | None = Field(
        None, description="the pages of each PDF or TIFF to read, such as 3, 1..10 or 5.."
    )

    _answer_use: AnswerUse = PrivateAttr(AnswerUse())

    @property
    def answer_use(self) -> AnswerUse:
        """How the job's taps and edits use an answer. It is derived from them, so it has no flag."""
        return self._answer_use

    def with_answer_use(self, use: AnswerUse) -> Self:
        settings = self.model_copy()
        settings._answer_use = use
        return settings

    @property
    def named_columns(self) -> set[str]:
        given = [value for key, value in self if key.endswith("_column") and isinstance(value, str)]
        return {*given, *self.image_column}

    @property
    def template_columns(self) -> list[str]:
        texts = filter(None, (self.image_template, self.prompt_template))
        return [name for text in texts for name in Template.parse(text).columns]

    @field_validator("image_column", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else () if value is None else value

    @field_validator("pages", mode="before")
    @classmethod
    def _check_pages(cls, pages: Any) -> Any:
        if pages is None:
            return None
        page_range(pages)
        return str(pages)

    @field_validator("image_template", "prompt_template")
    @classmethod
    def _check_template(cls, text: str | None) -> str | None:
        if text is not None:
            Template.parse(text)
        return text

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.number_rows and self.id_column is not None:
            raise ValueError("give either id_column or number_rows")
        for exclusive in _MUTUALLY_EXCLUSIVE:
            given = [
                name for name in exclusive if getattr(self, name) not in (None, (), NO_COLUMN, (NO_COLUMN,))
            ]
            if len(given) > 1:
                raise ValueError(f"give either {given[0]} or {given[1]}")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"unknown encoding {self.encoding!r}; try one such as cp1251 or gbk") from None
        return self
