"""What an engine is asked, whichever route the question came by."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from vlmtap.taps.parser import DEFAULT_TAP
from vlmtap.types.settings import EditSettings, SamplingSettings

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class ImageSlot:
    """Where the request's next image goes in a message."""


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant"]
    content: tuple[str | ImageSlot, ...]


class Prefill(Message):
    """The start of an answer, which the model continues. It is not part of the selection `answer`."""


@dataclass(frozen=True)
class Embeddings:
    """An image given as `[rows, width]` features instead of pixels."""

    values: "torch.Tensor"
    stage: Literal["auto", "before_projector", "after_projector"] = "auto"
    """`auto` tells them apart by their width."""
    grid: tuple[int, int] | None = None
    """Rows and columns of image tokens, for models whose positions depend on it (Qwen-VL)."""


@dataclass(frozen=True, kw_only=True)
class StoredEmbeddings(Embeddings):
    """Embeddings from a store, whose prompt tells what their rows do not: how the image was cut up."""

    prompt_token_ids: list[int]
    image_index: int


@dataclass(frozen=True)
class ImageFile:
    """A file that the engine's preparers fetch. Only a job or `load` makes one, never an HTTP request."""

    blob: Any
    """A corpus's `Blob`."""


@dataclass(frozen=True)
class Video:
    """It takes the place of a request's images."""

    source: Any
    """A file or its bytes, or a tuple of frames, each of them pixels or an image file."""
    fps: float | None = None
    frames: int | None = None
    start: float | None = None
    """With `end`, the part of a file to read, in seconds from its first frame. Both ends are included."""
    end: float | None = None
    max_pixels: int | None = None
    """A service's limit on each frame as it is decoded, and on all chosen frames once they are scaled."""

    @property
    def files(self) -> tuple[Any, ...]:
        return self.source if isinstance(self.source, tuple) else (self.source,)

    def mapped(self, change: Callable[[Any], Any]) -> "Video":
        listed = isinstance(self.source, list | tuple)
        return replace(self, source=tuple(map(change, self.source)) if listed else change(self.source))


Image = np.ndarray | bytes | ImageFile | Embeddings | Video
"""Decoded `[height, width, 3]` uint8 RGB pixels, an image file or its bytes, embeddings, or a video."""

Prompt = tuple[Message, ...] | str | list[int]
"""Turns for the chat template, raw text, or token ids."""


@dataclass(frozen=True)
class Request:
    id: str
    prompt: Prompt
    images: tuple[Image, ...] = ()
    taps: tuple[str, ...] = (DEFAULT_TAP,)
    sampling: SamplingSettings = field(default_factory=SamplingSettings)
    meta: dict[str, Any] = field(default_factory=dict)
    digest: str | None = None
    """Of the corpus's row, which a job stores to see later whether the row has changed."""
    edit_settings: EditSettings = field(default_factory=EditSettings)
    """Its tensors are loaded."""

    @property
    def video(self) -> Video | None:
        return next((image for image in self.images if isinstance(image, Video)), None)

    @property
    def files(self) -> tuple[Any, ...]:
        """Its images, or what its video is made of."""
        return self.video.files if self.video else self.images
