"""The bodies of requests."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Discriminator, Field, Tag, model_validator

from vlmtap.settings import DType, Prompting, Sampling, Settings

Size = Annotated[int, Field(ge=1, lt=2**31)]
TokenId = Annotated[int, Field(ge=0, lt=2**31, strict=True)]
# One error is reported, and a million of them take gigabytes to describe.
_FAIL_FAST = Field(fail_fast=True)
TokenList = Annotated[list[TokenId], _FAIL_FAST]
TapText = Annotated[str, Field(max_length=200)]

# One path segment that starts with no dot, so it can name nothing outside the store root.
_STORE_NAME = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$"
_MOST_STOP_CHARACTERS = 4096
_LONG_STOP = f"the stop texts have more than {_MOST_STOP_CHARACTERS} characters together"


class ImageEmbeddings(Settings):
    """An image given as `[rows, width]` features, in the form in which a reply holds a feature."""

    shape: tuple[Size, Size]
    dtype: DType
    data: str
    stage: Literal["auto", "before_projector", "after_projector"] = "auto"
    grid: tuple[Size, Size] | None = None


def _text_or(other: str) -> Discriminator:
    """With a discriminator, an error is about the form that was sent, not about every form."""
    return Discriminator(lambda value: "text" if isinstance(value, str) else other)


ImageBody = Annotated[
    Annotated[str, Tag("text")] | Annotated[ImageEmbeddings, Tag("embeddings")], _text_or("embeddings")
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
    content: Annotated[
        Annotated[str, Tag("text")] | Annotated[list[Part], _FAIL_FAST, Tag("parts")], _text_or("parts")
    ]


class FeaturesBody(Prompting, Sampling):
    """Give the text in one of three ways: `prompt`, `messages` or `prompt_token_ids`."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "What is a cat?"}]})

    id: str | None = Field(None, min_length=1, max_length=1024, description="names the row")
    images: Annotated[tuple[ImageBody, ...], _FAIL_FAST] = Field(
        (), description="base64 files, data URLs, URLs on allowed hosts, or embeddings"
    )
    messages: Annotated[list[MessageBody], _FAIL_FAST] | None = Field(
        None, min_length=1, description="OpenAI-style turns"
    )
    prompt_token_ids: TokenList | None = Field(None, min_length=1, description="a tokenised prompt")
    taps: Annotated[tuple[TapText, ...], _FAIL_FAST] | None = Field(
        None, description="[NAME=]POINT[:TOKENS[:POOL]]; the server's default_taps if unset"
    )
    store: str | None = Field(
        None, pattern=_STORE_NAME, description="write the row to the store of this name; needs an id"
    )

    @model_validator(mode="before")
    @classmethod
    def _prepare_lists(cls, fields: dict[str, Any]) -> dict[str, Any]:
        # Sampling's own check of `stop` would describe every wrong entry.
        if isinstance(stop := fields.get("stop"), list) and len(stop) > _MOST_STOP_CHARACTERS:
            raise ValueError(_LONG_STOP)
        lists = ("images", "taps", "stop")
        return fields | {name: [fields[name]] for name in lists if isinstance(fields.get(name), str)}

    @model_validator(mode="after")
    def _check(self) -> Self:
        has_prompt = "prompt" in self.model_fields_set or self.raw_prompt or self.system is not None
        if has_prompt + (self.messages is not None) + (self.prompt_token_ids is not None) > 1:
            raise ValueError(
                "give only one of prompt (with raw_prompt or system), messages and prompt_token_ids"
            )
        if self.store is not None and self.id is None:
            raise ValueError("a stored row is found by its id; give one")
        if sum(map(len, self.stop)) > _MOST_STOP_CHARACTERS:
            raise ValueError(_LONG_STOP)
        return self


class MixedInput(Settings):
    """An image, a text, or both."""

    image: ImageBody | None = None
    text: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.image is None and self.text is None:
            raise ValueError("give an image, a text or both")
        return self


TokenIds = Annotated[TokenList, Field(min_length=1)]
Input = Annotated[
    Annotated[str, Tag("text")] | Annotated[TokenIds, Tag("tokens")] | Annotated[MixedInput, Tag("object")],
    Discriminator(lambda value: {str: "text", list: "tokens"}.get(type(value), "object")),
]


def _as_inputs(value: Any) -> Any:
    is_list_of_inputs = isinstance(value, list) and not (value and isinstance(value[0], int))
    return value if is_list_of_inputs else [value]


class EmbeddingsBody(Settings):
    """OpenAI's request, with images and a choice of tap."""

    input: Annotated[
        list[Input],
        _FAIL_FAST,
        Field(min_length=1),
        BeforeValidator(_as_inputs, json_schema_input_type=Input | list[Input]),
    ] = Field(description="a text, an image's data URL, token ids or {image, text}; or a list of those")
    model: str | None = Field(None, description="the served model, if given")
    tap: TapText | None = Field(
        None, description="a tap that gives one row; the server's first default tap with +l2 if unset"
    )
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Size | None = Field(None, description="the tap's width, if given")
    user: str | None = Field(None, description="ignored")


class DetokenizeBody(Settings):
    token_ids: TokenList
