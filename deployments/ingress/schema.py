"""The bodies of requests."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Discriminator, Field, Tag, model_validator

from vlmtap.types import wire
from vlmtap.types.request_fields import FAIL_FAST, RequestFields, TapText, TokenList
from vlmtap.types.settings import DType, Settings

Size = Annotated[int, Field(ge=1, lt=2**31)]

# One path segment that starts with no dot, so it can name nothing outside the store root.
_STORE_NAME = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$"


class ImageEmbeddings(Settings):
    """An image given as `[rows, width]` features, in the form in which a reply holds a feature."""

    shape: tuple[Size, Size]
    dtype: DType
    data: str
    stage: Literal["auto", "before_projector", "after_projector"] = "auto"
    grid: tuple[Size, Size] | None = None


class TensorBody(Settings):
    """`[width]` or `[rows, width]`, in the form in which a reply holds a feature."""

    shape: tuple[Size, ...] = Field(min_length=1, max_length=2)
    dtype: DType
    data: str


Numbers = Annotated[list[float], FAIL_FAST]
GivenTensor = Annotated[
    Annotated[TensorBody, Tag("encoded")]
    | Annotated[Numbers, Tag("row")]
    | Annotated[list[Numbers], FAIL_FAST, Tag("rows")],
    Discriminator(
        lambda value: (
            "encoded"
            if not isinstance(value, list)
            else "rows"
            if value and isinstance(value[0], list)
            else "row"
        )
    ),
]


def text_or(other: str) -> Discriminator:
    """With a discriminator, an error is about the form that was sent, not about every form."""
    return Discriminator(lambda value: "text" if isinstance(value, str) else other)


ImageBody = Annotated[
    Annotated[str, Tag("text")] | Annotated[ImageEmbeddings, Tag("embeddings")], text_or("embeddings")
]


class TextPart(Settings):
    type: Literal["text"]
    text: str


class ImageUrl(Settings):
    url: str
    detail: Literal["auto", "low", "high", "original"] | None = Field(
        None, description="ignored: the model's processor chooses the resolution"
    )


class ImageUrlPart(Settings):
    type: Literal["image_url"]
    image_url: ImageUrl


class ImagePart(Settings):
    """With no image of its own, it stands for the next of the request's `images`."""

    type: Literal["image"]
    image: ImageBody | None = None
    url: str | None = None
    base64: str | None = None


VideoBody = Annotated[
    Annotated[str, Tag("text")]
    | Annotated[list[str], FAIL_FAST, Field(min_length=1, max_length=4096), Tag("frames")],
    text_or("frames"),
]


class VideoUrl(Settings):
    url: str


class VideoUrlPart(Settings):
    type: Literal["video_url"]
    video_url: VideoUrl


class VideoPart(Settings):
    """With no video of its own, it stands for the request's `video`."""

    type: Literal["video"]
    video: VideoBody | None = None
    url: str | None = None


ContentPart = Annotated[
    TextPart | ImageUrlPart | ImagePart | VideoUrlPart | VideoPart, Field(discriminator="type")
]


class MessageBody(Settings):
    role: Literal["system", "developer", "user", "assistant", "query", "document"]
    content: Annotated[
        Annotated[str, Tag("text")] | Annotated[list[ContentPart], FAIL_FAST, Tag("parts")], text_or("parts")
    ]


class FeaturesBody(RequestFields):
    """Give the text in one of three ways: `prompt`, `messages` or `prompt_token_ids`."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "What is a cat?"}]})
    needs_taps: ClassVar[bool] = True

    images: Annotated[tuple[ImageBody, ...], FAIL_FAST] = Field(
        (), description="base64 files, data URLs, URLs on allowed hosts, or embeddings"
    )
    video: VideoBody | None = Field(None, description="a file, given as an image is, or a list of frames")
    messages: Annotated[list[MessageBody], FAIL_FAST] | None = Field(
        None, min_length=1, description="turns as OpenAI or transformers write them"
    )
    store: str | None = Field(
        None, pattern=_STORE_NAME, description="write the row to the store of this name; needs an id"
    )
    tensors: Annotated[dict[str, GivenTensor], FAIL_FAST] = Field(
        {}, description="those that the edits name, by name: numbers, rows of them, or {shape, dtype, data}"
    )

    def _tensors(self) -> dict[str, Any]:
        return {
            name: one if isinstance(one, list) else wire.decode_tensor(list(one.shape), one.dtype, one.data)
            for name, one in self.tensors.items()
        }

    def _conversation(self) -> object:
        turns = self.model_dump(include={"messages"})["messages"]
        return [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in turns]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.store is not None and self.id is None:
            raise ValueError("a stored row is found by its id; give one")
        return self


class PlainTextBody(FeaturesBody):
    """A prompt from OpenAI's or vLLM's protocol, in which `<image>` is only text."""

    text_marks_images: ClassVar[bool] = False
    needs_taps: ClassVar[bool] = False


class MixedInput(Settings):
    """An image, a text, or both."""

    image: ImageBody | None = None
    text: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.image is None and self.text is None:
            raise ValueError("give an image, a text or both")
        return self


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value


def _input_kind(value: Any) -> str:
    if isinstance(value, list):
        return "messages" if value and _is_turn(value[0]) else "tokens"
    return "text" if isinstance(value, str) else "object"


def as_inputs(value: Any) -> Any:
    is_one = not isinstance(value, list) or (value and (isinstance(value[0], int) or _is_turn(value[0])))
    return [value] if is_one else value


TokenIds = Annotated[TokenList, Field(min_length=1)]
Conversation = Annotated[list[MessageBody], FAIL_FAST, Field(min_length=1)]
Input = Annotated[
    Annotated[str, Tag("text")]
    | Annotated[TokenIds, Tag("tokens")]
    | Annotated[Conversation, Tag("messages")]
    | Annotated[MixedInput, Tag("object")],
    Discriminator(_input_kind),
]
Inputs = Annotated[
    list[Input],
    FAIL_FAST,
    Field(min_length=1),
    BeforeValidator(as_inputs, json_schema_input_type=Input | list[Input]),
]
Conversations = Annotated[
    list[Conversation],
    FAIL_FAST,
    Field(min_length=1),
    BeforeValidator(as_inputs, json_schema_input_type=Conversation | list[Conversation]),
]


class EmbeddingsBody(Settings):
    """OpenAI's request and vLLM's, with images and a choice of tap. Give `input` or `messages`."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "a cat"}]})

    input: Inputs | None = Field(
        None, description="a text, an image's data URL, token ids, turns or {image, text}; or a list of those"
    )
    messages: Conversations | None = Field(None, description="a conversation, or a list of them")
    model: str | None = Field(None, description="the served model, if given")
    tap: TapText | None = Field(
        None, description="embedding, or a tap of one row; the server's first default tap with +l2 if unset"
    )
    encoding_format: Literal["float", "base64"] | None = Field(None, description="float if unset")
    dimensions: Size | None = Field(None, description="the tap's width, or the first columns of embedding")
    use_activation: bool | None = Field(None, description="false leaves +l2 off the default tap")
    truncate_prompt_tokens: Size | Literal[-1] | None = Field(
        None, description="cut each prompt to this many tokens, or with -1 to the most that fit"
    )
    truncation_side: Literal["left", "right"] | None = Field(
        None, description="the end to cut; right if unset"
    )
    add_generation_prompt: bool | None = Field(
        None, description="open the assistant's turn; if unset, unless the last turn is one"
    )
    continue_final_message: bool = Field(False, description="leave the last turn open")
    add_special_tokens: bool | None = Field(
        None, description="add the tokenizer's own tokens to the template's; as transformers does if unset"
    )
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "little"
    user: str | None = Field(None, description="ignored")
    request_id: str | None = Field(None, description="ignored")
    priority: Literal[0] = 0

    @property
    def inputs(self) -> Sequence[Input]:
        return self.input or self.messages or ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.input is None) == (self.messages is None):
            raise ValueError("give either input or messages")
        if self.add_generation_prompt and self.continue_final_message:
            raise ValueError("give only one of add_generation_prompt and continue_final_message")
        if self.tap is not None and self.use_activation is not None:
            raise ValueError("a tap says itself whether it is scaled, with +l2; drop use_activation")
        return self


class DetokenizeBody(Settings):
    token_ids: TokenList
