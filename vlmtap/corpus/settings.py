"""How a corpus is read, where a guess will not do."""

import io
from typing import Literal, Self

from pydantic import Field, model_validator

from vlmtap.settings import Settings

NO_COLUMN = "none"


class CorpusSettings(Settings):
    """Which column plays which part. Each is guessed unless named, and `none` switches the guess off."""

    id_column: str | None = Field(None, description="the column that names each row")
    image_column: str | None = Field(None, description="the column of image paths, URLs, bytes or pixels")
    prompt_column: str | None = Field(None, description="the column of prompts, or none to use --prompt")
    messages_column: str | None = Field(None, description="the column of conversations, or none")
    answer_column: str | None = Field(None, description="the column of answers to teacher-force, or none")
    embeddings_column: str | None = Field(None, description="a column of image embeddings, instead of images")
    embeddings_stage: Literal["auto", "before_projector", "after_projector"] = Field(
        "auto", description="where the embeddings enter the model; auto goes by their width"
    )
    image_root: str | None = Field(None, description="the folder that relative image paths start from")
    number_rows: bool = Field(False, description="use FILE:N as ids, for a corpus whose own ids repeat")
    encoding: str | None = Field(None, description="a manifest's encoding, if not Unicode or Windows-1252")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.number_rows and self.id_column is not None:
            raise ValueError("give either id_column or number_rows")
        if self.embeddings_column not in (None, NO_COLUMN) and self.image_column not in (None, NO_COLUMN):
            raise ValueError("give either image_column or embeddings_column")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"unknown encoding {self.encoding!r}; try one such as cp1251 or gbk") from None
        return self
