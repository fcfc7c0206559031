"""The fields of `POST /v1/features`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from vlmtap.settings import DType, Prompting, Sampling, Settings

Size = Annotated[int, Field(ge=1, lt=2**31)]
TokenId = Annotated[int, Field(ge=0, lt=2**31, strict=True)]


class EmbeddingsBody(Settings):
    shape: tuple[Size, Size]
    dtype: DType
    data: str
    stage: Literal["auto", "before_projector", "after_projector"] = "auto"
    grid: tuple[Size, Size] | None = None


def _text_or(other: str) -> Discriminator:
    """With a discriminator, an error is about the form that was sent, not about every form."""
    return Discriminator(lambda value: "text" if isinstance(value, str) else other)


ImageBody = Annotated[
    Annotated[str, Tag("text")] | Annotated[EmbeddingsBody, Tag("embeddings")], _text_or("embeddings")
]


class TextPart(Settings):
    type: Literal["text"]
    text: str


class ImageUrl(Settings):
    url: str
    detail: Literal["auto"] = "auto"


class ImageUrlPart(Settings):
    type: Literal["image_url"]
    image_url: ImageUrl


class ImagePart(Settings):
    """Stands for the next of the request's `images`."""

    type: Literal["image"]


Part = Annotated[TextPart | ImageUrlPart | ImagePart, Field(discriminator="type")]


class MessageBody(Settings):
    role: Literal["system", "user", "assistant"]
    content: Annotated[Annotated[str, Tag("text")] | Annotated[list[Part], Tag("parts")], _text_or("parts")]


class FeaturesBody(Prompting, Sampling):
    id: str | None = Field(None, min_length=1, max_length=1024)
    images: tuple[ImageBody, ...] = ()
    messages: list[MessageBody] | None = Field(None, min_length=1)
    prompt_token_ids: list[TokenId] | None = Field(None, min_length=1)
    taps: tuple[str, ...] | None = None

    @model_validator(mode="before")
    @classmethod
    def _one_text_is_a_list(cls, fields: dict[str, Any]) -> dict[str, Any]:
        lists = ("images", "taps", "stop")
        return fields | {name: [fields[name]] for name in lists if isinstance(fields.get(name), str)}

    @model_validator(mode="after")
    def _check_one_prompt(self) -> Self:
        has_prompt = "prompt" in self.model_fields_set or self.raw_prompt or self.system is not None
        if has_prompt + (self.messages is not None) + (self.prompt_token_ids is not None) > 1:
            raise ValueError(
                "give only one of prompt (with raw_prompt or system), messages and prompt_token_ids"
            )
        return self
