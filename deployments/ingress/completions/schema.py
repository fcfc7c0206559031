"""The bodies of OpenAI's two generation requests, with vLLM's additions and vlmtap's."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, Tag, model_validator

from vlmtap.deployments.ingress.parsing import parse_object
from vlmtap.deployments.ingress.schema import Conversation, GivenTensor, Size, TokenIds, as_inputs, text_or
from vlmtap.errors import BadRequestError
from vlmtap.types.request_fields import FAIL_FAST, TapText
from vlmtap.types.settings import Settings, validate

_MOST_TOP_LOGPROBS = 20
"""The limit of both OpenAI and vLLM."""
_IGNORED = ("user", "metadata", "request_id")
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "min_p": (0,),
    "logit_bias": ({},),
    "best_of": (1,),
    "num_beams": (1,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "store": (False,),
    "priority": (0,),
}
"""The fields that clients send and that vlmtap cannot apply, each with the values that switch it off."""

TopLogprobs = Annotated[int, Field(ge=0, le=_MOST_TOP_LOGPROBS, strict=True)]
Texts = Annotated[
    Annotated[str, Tag("text")] | Annotated[list[str], FAIL_FAST, Tag("texts")], text_or("texts")
]
TapTexts = Annotated[tuple[TapText, ...], FAIL_FAST]
Prompt = Annotated[Annotated[str, Tag("text")] | Annotated[TokenIds, Tag("tokens")], text_or("tokens")]
Prompts = Annotated[
    list[Prompt],
    FAIL_FAST,
    Field(min_length=1),
    BeforeValidator(as_inputs, json_schema_input_type=Prompt | list[Prompt]),
]


class StreamOptions(Settings):
    include_usage: bool = Field(False, description="end with a chunk that holds the token counts")


class GenerationBody(Settings):
    """The fields that both routes have."""

    model: str | None = Field(None, description="the served model, if given")
    temperature: float = Field(0.0, ge=0, le=100, description="0 decodes greedily")
    top_p: float | None = Field(None, gt=0, le=1, description="the checkpoint's if unset")
    top_k: int | None = Field(None, ge=-1, lt=2**31, description="the checkpoint's if unset; 0 or -1 for all")
    repetition_penalty: float | None = Field(None, ge=0.01, le=100, description="the checkpoint's if unset")
    stop: Texts = Field([], description="texts that end the answer, and are left out of it")
    seed: int | None = Field(None, ge=0, lt=2**63, description="makes sampling repeatable")
    n: Size = Field(1, description="answers to sample for each prompt")
    stream: bool = Field(False, description="send the answer as server-sent events, token by token")
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = Field(False, description="add the token ids of the prompt and of the answer")
    taps: TapTexts = Field((), description="as for /v1/features; each choice then has a record")
    edits: TapTexts | None = Field(None, description="as for /v1/features; the server's own if unset")
    tensors: Annotated[dict[str, GivenTensor], FAIL_FAST] = Field({}, description="as for /v1/features")

    @property
    def inputs(self) -> Sequence[dict[str, Any]]:
        """For each prompt, the fields that give it to /v1/features."""
        raise NotImplementedError

    @property
    def max_new_tokens(self) -> int | None:
        """None asks for as many as fit."""
        raise NotImplementedError

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report at each position. None asks for no log-probabilities."""
        raise NotImplementedError

    @property
    def echoes(self) -> bool:
        return False

    @model_validator(mode="before")
    @classmethod
    def _list_one(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {
            name: [fields[name]] for name in ("taps", "edits") if isinstance(fields.get(name), str)
        }

    @model_validator(mode="after")
    def _check_sampling(self) -> Self:
        if self.n > 1 and not self.temperature:
            raise ValueError("greedy answers are all the same; give a temperature above 0, or drop n")
        if self.stream and self.echoes:
            raise ValueError("an echoed prompt cannot be streamed; drop echo or stream")
        return self


class CompletionBody(GenerationBody):
    """Continues a text as it is written, with no chat template."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "A cat is", "max_tokens": 8}]})

    prompt: Prompts = Field(description="a text or token ids, or a list of those")
    max_tokens: int = Field(16, ge=0, description="the most tokens to generate")
    logprobs: TopLogprobs | None = Field(None, description="score each token, and this many of the likeliest")
    echo: bool = Field(False, description="put the prompt, and its scores, before the answer")

    @property
    def inputs(self) -> Sequence[dict[str, Any]]:
        return [
            {"prompt": one, "raw_prompt": True} if isinstance(one, str) else {"prompt_token_ids": one}
            for one in self.prompt
        ]

    @property
    def max_new_tokens(self) -> int:
        return self.max_tokens

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def echoes(self) -> bool:
        return self.echo


class TemplateArguments(Settings):
    enable_thinking: bool | None = None


class ChatBody(GenerationBody):
    """Answers a conversation, which may hold images or a video."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "What is a cat?"}]}]}
    )

    messages: Conversation
    max_completion_tokens: Size | None = Field(None, description="as many as fit if unset")
    max_tokens: Size | None = Field(None, description="the older name of max_completion_tokens")
    logprobs: bool = Field(False, description="score each token of the answer")
    top_logprobs: TopLogprobs = Field(0, description="with logprobs, also this many of the likeliest tokens")
    add_generation_prompt: bool | None = Field(
        None, description="open the assistant's turn; if unset, unless the last turn is one"
    )
    continue_final_message: bool = Field(False, description="leave the last turn open")
    add_special_tokens: bool | None = Field(
        None, description="add the tokenizer's own tokens to the template's; as transformers does if unset"
    )
    chat_template_kwargs: TemplateArguments = TemplateArguments()

    @property
    def inputs(self) -> Sequence[dict[str, Any]]:
        return [{"messages": self.messages}]

    @property
    def max_new_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @model_validator(mode="after")
    def _check_chat(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs; set that to true")
        if self.add_generation_prompt and self.continue_final_message:
            raise ValueError("give only one of add_generation_prompt and continue_final_message")
        return self


class RenderBody(ChatBody):
    """A chat request whose prompt is only tokenised."""

    truncate_prompt_tokens: Size | None = Field(None, description="the most tokens to return")
    truncation_side: Literal["left", "right"] = Field("right", description="the end to cut")


_Body = TypeVar("_Body", bound=GenerationBody)


def parse_body(kind: type[_Body], content: bytes) -> _Body:
    """Validates a body. As in OpenAI's API, a field that is null counts as unset."""
    fields = _without_nulls(parse_object(content))
    for name, neutral in _UNSUPPORTED.items():
        if fields.pop(name, neutral[0]) not in neutral:
            raise BadRequestError(f"{name} is not supported; drop it, or set it to {json.dumps(neutral[0])}")
    if isinstance(turns := fields.get("messages"), list):
        fields["messages"] = [_plain_turn(turn) if isinstance(turn, dict) else turn for turn in turns]
    return validate(kind, {name: value for name, value in fields.items() if name not in _IGNORED})


def _plain_turn(turn: dict[str, Any]) -> dict[str, Any]:
    """Drops the empty fields that clients write into a turn, such as `refusal` when they repeat an answer."""
    plain = {name: value for name, value in turn.items() if value or name == "content"}
    if plain.get("type") == "text":  # lm-eval marks its turns like this.
        del plain["type"]
    if isinstance(parts := plain.get("content"), list):
        plain["content"] = [_without_nulls(part) if isinstance(part, dict) else part for part in parts]
    return plain


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
