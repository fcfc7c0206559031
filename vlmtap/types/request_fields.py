"""The fields of one request, as a caller gives them over HTTP or in Python."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from vlmtap.errors import BadRequestError
from vlmtap.types.engine_info import EngineInfo
from vlmtap.types.messages import parse_turns
from vlmtap.types.request import Request, Video
from vlmtap.types.request_builder import make_request
from vlmtap.types.settings import (
    ClipBounds,
    EditSettings,
    FrameSettings,
    PageChoice,
    PromptSettings,
    SamplingSettings,
    take_settings,
)

DEFAULT_ID = "request"
"""Fixed, because the id seeds sampling: the same question gets the same answer."""

# Stop at a list's first wrong entry, because describing a million of them takes gigabytes.
FAIL_FAST = Field(fail_fast=True)
TokenList = Annotated[list[Annotated[int, Field(ge=0, lt=2**31, strict=True)]], FAIL_FAST]
TapText = Annotated[str, Field(max_length=2000)]

_MOST_EDITS = 256
_MOST_STOP_CHARACTERS = 4096
_LONG_STOP = f"the stop texts have more than {_MOST_STOP_CHARACTERS} characters together"


class RequestFields(PromptSettings, SamplingSettings, FrameSettings, ClipBounds, PageChoice):
    text_marks_images: ClassVar[bool] = True
    """Whether `<image>` in the text of a message stands for an image."""

    id: str | None = Field(None, min_length=1, max_length=1024, description="names the row")
    images: tuple[Any, ...] = ()
    video: Any = None
    messages: list[Any] | None = Field(None, min_length=1)
    prompt_token_ids: TokenList | None = Field(None, min_length=1, description="a tokenised prompt")
    taps: Annotated[tuple[TapText, ...], FAIL_FAST] | None = Field(
        None, description="[NAME=]POINT[:TOKENS[:POOL]][+OP]...; the server's default_taps if unset"
    )
    edits: Annotated[tuple[TapText, ...], FAIL_FAST] | None = Field(
        None, max_length=_MOST_EDITS, description="POINT[:TOKENS]+CHANGE; the server's own if unset"
    )
    tensors: dict[str, Any] = Field({})

    def to_request(self, info: EngineInfo, more_images: Sequence[Any] = ()) -> tuple[Request, list[Any]]:
        """Returns the request without images, and the images as they were given, in the prompt's order.

        The caller loads the images, because the service may not open the paths that `load` may.
        """
        turns, images = None, [*self.images, *more_images]
        if has_video := self.video is not None:
            images.append(Video(self.video))
        if self.messages is not None:
            turns, written = parse_turns(self._conversation(), has_video, self.text_marks_images)
            places = sum(image is None for image in written)
            if places != len(images):
                raise BadRequestError(
                    f'images has {len(images)} entries and messages has {places} {{"type": "image"}} parts '
                    "or <image> marks; put one such part where each image belongs"
                )
            given = iter(images)
            images = [next(given) if image is None else image for image in written]
        has_bounds = self.start is not None or self.end is not None
        if has_bounds and not any(isinstance(image, Video) for image in images):
            raise BadRequestError(
                "start and end bound a clip of a video, and the request has none; drop them"
            )
        taps = info.default_taps if self.taps is None else self.taps
        edits = info.default_edit_settings.edits if self.edits is None else self.edits
        edit_settings = EditSettings(
            edits=edits, tensors=info.default_edit_settings.tensors | self._tensors()
        ).loaded()
        request = make_request(
            self.id or DEFAULT_ID,
            images,
            prompt_settings=self,
            frame_settings=self,
            turns=turns,
            token_ids=self.prompt_token_ids,
            start=self.start,
            end=self.end,
            page=self.page,
            dpi=self.dpi,
            taps=taps,
            sampling=take_settings(SamplingSettings, dict(self)),
            edit_settings=edit_settings,
        )
        return replace(request, images=()), list(request.images)

    def _tensors(self) -> dict[str, Any]:
        return self.tensors

    def _conversation(self) -> object:
        return self.messages

    @model_validator(mode="before")
    @classmethod
    def _prepare_lists(cls, fields: dict[str, Any]) -> dict[str, Any]:
        # Sampling's own check of `stop` would describe every wrong entry.
        if isinstance(stop := fields.get("stop"), list) and len(stop) > _MOST_STOP_CHARACTERS:
            raise ValueError(_LONG_STOP)
        lists = ("images", "taps", "edits", "stop")
        return fields | {name: [fields[name]] for name in lists if isinstance(fields.get(name), str)}

    @model_validator(mode="after")
    def _check_text(self) -> Self:
        has_prompt = "prompt" in self.model_fields_set or self.raw_prompt
        if has_prompt + (self.messages is not None) + (self.prompt_token_ids is not None) > 1:
            raise ValueError("give only one of prompt (with raw_prompt), messages and prompt_token_ids")
        if self.prompt_token_ids is not None and (self.system is not None or self.prefill is not None):
            raise ValueError(
                "prompt_token_ids are sent as they are; give only one of them and system or prefill"
            )
        if sum(map(len, self.stop)) > _MOST_STOP_CHARACTERS:
            raise ValueError(_LONG_STOP)
        return self
