"""The bodies of replies, as the OpenAPI document describes them. The tests hold real replies to these."""

from typing import Any, Literal

from pydantic import Field

from vlmtap.types.record import Column
from vlmtap.types.settings import DType, Settings


class Tensor(Settings):
    shape: list[int]
    dtype: DType | Literal["int8", "uint8"] = Field(description="int8 after +int8, and uint8 after +bits")
    data: str = Field(description="base64 of the little-endian values, row after row")


class FeaturesReply(Settings):
    id: str
    features: dict[str, Tensor | None] = Field(description="null where a one-row tap selected nothing")
    positions: dict[str, list[int]] = Field(description="the position of each row of a [rows, width] tap")
    patches: dict[str, list[tuple[int, int, int, int]]] = Field(
        description="each such row's image, tile, patch row and patch column; -1 where one does not apply"
    )
    indices: dict[str, list[int] | list[list[int]]] = Field(description="the columns of a top-k tap's values")
    scales: dict[str, float | list[float]] = Field({}, description="what each row of +int8 is multiplied by")
    columns: dict[str, Column]
    prompt_token_ids: list[int]
    output_token_ids: list[int]
    output_text: str
    frame_times: list[float] = Field([], description="for a video, the time in seconds of each tile")


class Embedding(Settings):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str = Field(description="numbers, or base64 of little-endian float32")


class Usage(Settings):
    prompt_tokens: int
    total_tokens: int


class EmbeddingsReply(Settings):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: Usage


class DetokenizeReply(Settings):
    tokens: list[str]
    bytes: list[list[int]] = Field(description="each token's UTF-8, which may be only a part of a character")


class ModelReply(Settings):
    id: str
    object: Literal["model"] = "model"
    created: int = Field(description="when the service started, in seconds since 1970")
    owned_by: Literal["vlmtap"] = "vlmtap"
    max_model_len: int


class ModelsReply(Settings):
    object: Literal["list"] = "list"
    data: list[ModelReply]


class PointReply(Settings):
    width: int
    per_token: bool


class TapsReply(Settings):
    model: str
    revision: str | None
    dtype: DType
    identity: dict[str, Any] = Field(
        description="the settings that change the numbers, as a store records them"
    )
    model_files: dict[str, dict[str, str]] | None = Field(
        description="the BLAKE3 digest of each local file that can change the numbers"
    )
    default_taps: tuple[str, ...]
    default_edits: tuple[str, ...]
    heads: dict[str, tuple[int, int]] = Field(description="the columns that each +head[NAME] takes and gives")
    head_digests: dict[str, str] = Field(description="as a store records them")
    clamp_digests: dict[str, str] = Field(description="of the heads that +clamp takes, with their decoders")
    can_generate: bool
    limits: dict[str, int]
    points: dict[str, PointReply]


class Error(Settings):
    type: str = Field(description="a class in vlmtap.errors")
    message: str


class ErrorReply(Settings):
    error: Error


class PoolingOutput(Settings):
    object: Literal["pooling"]
    index: int
    data: list[float] | list[list[float]] | str = Field(
        description="numbers, a row of them for each token, or base64 of little-endian embed_dtype"
    )


class PoolingReply(Settings):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[PoolingOutput]
    usage: Usage


class RerankDocument(Settings):
    text: str | None
    multi_modal: list[dict[str, Any]] | None


class RerankResult(Settings):
    index: int = Field(description="the document's place in the request")
    relevance_score: float
    document: RerankDocument | None = None


class RerankReply(Settings):
    id: str
    model: str
    results: list[RerankResult] = Field(description="the best first")
    usage: Usage


class GenerationUsage(Usage):
    completion_tokens: int


class Choice(Settings):
    index: int
    finish_reason: Literal["stop", "length"]
    logprobs: dict[str, Any] | None = Field(description="in the form that OpenAI's API has for this route")
    token_ids: list[int] = Field([], description="with return_token_ids")
    record: FeaturesReply | None = Field(None, description="with taps")


class CompletionChoice(Choice):
    text: str
    prompt_token_ids: list[int] = Field([], description="with return_token_ids")


class ChatMessage(Settings):
    role: Literal["assistant"]
    content: str


class ChatChoice(Choice):
    message: ChatMessage


class HiddenStatesFile(Settings):
    hidden_states_path: str


class GenerationReply(Settings):
    id: str
    created: int
    model: str
    usage: GenerationUsage
    kv_transfer_params: HiddenStatesFile | None = Field(None, description="for speculators' client")


class CompletionReply(GenerationReply):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class ChatReply(GenerationReply):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    prompt_token_ids: list[int] = Field([], description="with return_token_ids")


class RenderReply(Settings):
    token_ids: list[int]
