"""Every setting, defined once. The CLI's flags, YAML keys and Python arguments all come from here."""

import difflib
import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from vlmtap.errors import BadRequestError, UsageError
from vlmtap.taps.edits import named_tensors

DEFAULT_PROMPT = "What is the content of this image?"

MOST_PREPARERS = 64
MAX_DPI = 2400

DType = Literal["float32", "bfloat16", "float16"]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())


class ModelSettings(Settings):
    """Which model runs, and everything about it that changes the numbers."""

    model: str = Field(min_length=1, description="a Hugging Face name or a folder, of a model or an adapter")
    revision: str | None = Field(None, description="the model's branch, tag or commit")
    dtype: Literal["auto", DType] = Field(
        "auto", description="auto is the checkpoint's, or float32 on a CPU without fast bfloat16"
    )
    processor_args: dict[str, Any] = Field({}, description="an argument of the image processor")
    white_level: int | None = Field(
        None, ge=1, description="the value of white in deep grey images that declare no depth, such as 4095"
    )
    adapter: str | None = Field(
        None,
        min_length=1,
        description="a LoRA adapter to merge into the model; none ignores one in the model's folder",
    )
    projector: str | None = Field(None, description="a file of projector weights to use")
    vision_tower: str | None = Field(None, description="a CLIP or SigLIP tower to join to the model")
    trust_remote_code: bool = Field(False, description="allow the checkpoint's own Python code to run")


class EngineSettings(ModelSettings):
    """A model, and how it is spread over devices."""

    tensor_parallel: int = Field(1, ge=1, description="ranks that share each layer")
    pipeline_parallel: int = Field(1, ge=1, description="stages that share the layers")
    replicas: int = Field(1, ge=1, description="engines to run")
    max_replicas: int | None = Field(None, ge=1, description="add engines under load, up to this many")
    preparers: int | None = Field(
        None,
        ge=0,
        le=MOST_PREPARERS,
        description="processes that decode for each engine (default: by its cores; 0: threads)",
    )
    engine_args: dict[str, Any] = Field({}, description="an argument of vLLM's engine")
    heads: dict[str, Path] = Field({}, description="a linear layer or sparse autoencoder, for +head[KEY]")
    unverified: bool = Field(False, description="run a model with no family file that cannot be checked")

    @model_validator(mode="after")
    def _check_replicas(self) -> Self:
        if self.max_replicas is not None and self.max_replicas < self.replicas:
            raise ValueError("max_replicas must be at least replicas")
        return self


class PromptSettings(Settings):
    """The text that goes with each image, unless its row brings its own."""

    prompt: str = Field(DEFAULT_PROMPT, description="the user's turn, wrapped by the chat template")
    raw_prompt: bool = Field(False, description="send the prompt as written, with no chat template")
    system: str | None = Field(None, description="a system message")
    prefill: str | None = Field(
        None,
        min_length=1,
        exclude_if=lambda text: text is None,
        description="opens the assistant's turn with this text, and leaves it open",
    )

    @model_validator(mode="after")
    def _check_system(self) -> Self:
        if self.raw_prompt and self.system is not None:
            raise ValueError("a raw prompt is sent as written; put the system message into it")
        if self.raw_prompt and self.prefill is not None:
            raise ValueError("a raw prompt is sent as written; end it with the prefill's text")
        return self


class FrameSettings(Settings):
    """Which frames of a video the model sees. Its own processor chooses them."""

    fps: float | None = Field(None, gt=0, le=1000, description="frames to sample for each second of a video")
    frames: int | None = Field(None, ge=1, le=100_000, description="frames to sample from each video")

    @model_validator(mode="after")
    def _check_framing(self) -> Self:
        if self.fps is not None and self.frames is not None:
            raise ValueError("give either fps or frames")
        return self


class ClipBounds(Settings):
    """The part of one video that the model sees."""

    start: float | None = Field(None, ge=0, allow_inf_nan=False, description="the clip's start, in seconds")
    end: float | None = Field(None, ge=0, allow_inf_nan=False, description="the clip's end, in seconds")

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.end is not None and self.end <= (self.start or 0):
            raise ValueError(f"a clip's end must come after its start, and {self.end:g} does not")
        return self


class RenderSettings(Settings):
    """How a PDF's page becomes a picture."""

    dpi: int | None = Field(
        None,
        ge=1,
        le=MAX_DPI,
        description="the resolution of a PDF's pages (default: the size the model takes)",
    )


class PageChoice(RenderSettings):
    """The page of a PDF or a TIFF that the model sees."""

    page: int | None = Field(None, ge=1, lt=10**9, description="the page of a PDF or a TIFF, counted from 1")


class EditSettings(Settings):
    """What is changed in the forward pass."""

    edits: tuple[str, ...] = Field((), description="POINT[:TOKENS]+CHANGE, such as layer.8+add[T,4]")
    tensors: dict[str, Any] = Field({}, description="a .npy or safetensors file that an edit names as KEY")

    @field_validator("edits", mode="before")
    @classmethod
    def _list_one(cls, edits: object) -> object:
        return [edits] if isinstance(edits, str) else edits

    def loaded(self) -> "EditSettings":
        """Returns a copy in which the tensors that the edits name are arrays, and the others are gone."""
        return self.model_copy(
            update={"tensors": named_tensors(self.edits, self.tensors) if self.edits else {}}
        )


class SamplingSettings(Settings):
    """What is generated after the prompt."""

    max_new_tokens: int = Field(0, ge=0, description="tokens to generate")
    temperature: float = Field(0.0, ge=0, le=100, description="0 decodes greedily")
    stop: tuple[str, ...] = Field((), description="text that ends generation")
    seed: int = Field(0, ge=0, lt=2**63, description="with a row's id, seeds sampling and sampleK")

    @field_validator("stop", mode="before")
    @classmethod
    def _list_one(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _check_stop(self) -> Self:
        if "" in self.stop:
            raise ValueError("a stop text cannot be empty")
        return self


SettingsT = TypeVar("SettingsT", bound=BaseModel)

# What a value must be, by pydantic's type of error.
_REQUIREMENTS = {
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "be a whole number"),
    **dict.fromkeys(("float_type", "float_parsing"), "be a number"),
    **dict.fromkeys(("bool_type", "bool_parsing"), "be true or false"),
    **dict.fromkeys(("list_type", "tuple_type"), "be a list"),
    "dict_type": "be a mapping from names to values",
    "string_type": "be a string",
    "path_type": "be a path",
    "finite_number": "be a finite number",
    "literal_error": "be {expected}",
    "greater_than": "be more than {gt}",
    "greater_than_equal": "be at least {ge}",
    "less_than": "be less than {lt}",
    "less_than_equal": "be at most {le}",
    "string_too_long": "have at most {max_length} characters",
    "too_long": "have at most {max_length} entries",
}


def check_keywords(names: Iterable[str], known: Collection[str]) -> None:
    """Refuse the first of `names` that is not known, and suggest the closest one that is."""
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            raise UsageError(f"unknown setting {name!r}" + (f"; did you mean {close[0]}?" if close else ""))


def take_settings(kind: type[SettingsT], values: Mapping[str, Any]) -> SettingsT:
    """Build `kind` from those of `values` that are its fields."""
    return validate(kind, {name: values[name] for name in kind.model_fields if name in values}, UsageError)


def validate(
    kind: type[SettingsT], fields: dict[str, Any], error_type: type[UsageError] = BadRequestError
) -> SettingsT:
    """Build `kind`, or say in one line what is wrong."""
    if unknown := fields.keys() - kind.model_fields.keys():
        known = ", ".join(sorted(kind.model_fields))
        raise error_type(f"unknown field {json.dumps(min(map(str, unknown))[:100])}; use {known}")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise error_type(" ".join(_describe(error.errors()[0])[:500].split())) from None


def _describe(error: Mapping[str, Any]) -> str:
    """Words one of pydantic's errors as a sentence about the setting."""
    where, kind, limits = ".".join(map(str, error["loc"])), error["type"], error.get("ctx", {})
    if limits.get("min_length") == 1:
        return f"{where} cannot be empty"
    if kind not in _REQUIREMENTS:
        reason = error["msg"].removeprefix("Value error, ")
        return f"{where}: {reason}" if where else reason
    value, sentence = error["input"], f"{where} must {_REQUIREMENTS[kind].format_map(limits)}"
    if "max_length" in limits:
        return sentence
    # What was meant as a string may be a secret, and any other kind of value may be huge.
    is_shown = isinstance(value, str | float) or (isinstance(value, int) and abs(value) < 2**64)
    found = f"{value!r:.60}" if is_shown and kind != "string_type" else type(value).__name__
    return f"{sentence}, not {found}"
