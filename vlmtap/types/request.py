"""A request to an engine, in the form that every route converts its input to."""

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
    """A placeholder in a message for the request's next image."""


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "query", "document"]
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
    """Embeddings read from a store, with the prompt that they were stored with.

    The prompt's tokens show how the image was split into tiles, which the rows alone do not.
    """

    prompt_token_ids: list[int]
    image_index: int


@dataclass(frozen=True)
class ImageFile:
    """A file that the engine's preparers fetch. Only a job or `load` makes one, never an HTTP request."""

    blob: Any
    """A corpus's `Blob`."""


@dataclass(frozen=True)
class Video:
    """A video input. A request holds either one video or any number of images."""

    source: Any
    """A file or its bytes, or a tuple of frames, each of them pixels or an image file."""
    fps: float | None = None
    frames: int | None = None
    start: float | None = None
    """With `end`, the part of a file to read, in seconds from its first frame. Both ends are included."""
    end: float | None = None
    max_pixels: int | None = None
    """A service's pixel limit for each decoded frame, and for all chosen frames after scaling."""

    @property
    def files(self) -> tuple[Any, ...]:
        return self.source if isinstance(self.source, tuple) else (self.source,)

    def mapped(self, change: Callable[[Any], Any]) -> "Video":
        """Return a copy in which `change` has been applied to the file, or to each frame."""
        listed = isinstance(self.source, list | tuple)
        return replace(self, source=tuple(map(change, self.source)) if listed else change(self.source))


@dataclass(frozen=True)
class Page:
    """One page of a PDF or a TIFF."""

    source: Any
    """The file or its bytes."""
    number: int | None = None
    """It counts from 1. Without it, the file must have only one page."""
    dpi: int | None = None
    """A PDF's resolution. Without it, the page gets the size that the model takes."""
    max_pixels: int | None = None
    """A service's pixel limit."""
    file_digest: str | None = None
    """The hash of the whole file, once it is known."""
    is_cut: bool = False
    """Whether `source` holds only this page, and not the whole file."""

    def mapped(self, change: Callable[[Any], Any]) -> "Page":
        """Return a copy in which `change` has been applied to the file."""
        return replace(self, source=change(self.source))


Image = np.ndarray | bytes | ImageFile | Embeddings | Video | Page
"""Decoded `[height, width, 3]` uint8 RGB pixels, an image file or its bytes, embeddings, video or a page."""

Prompt = tuple[Message, ...] | str | list[int]
"""Turns for the chat template, raw text, or token ids."""


@dataclass(frozen=True)
class Request:
    """One prompt with its images, and the taps and edits to apply to it."""

    id: str
    prompt: Prompt
    images: tuple[Image, ...] = ()
    taps: tuple[str, ...] = (DEFAULT_TAP,)
    sampling: SamplingSettings = field(default_factory=SamplingSettings)
    meta: dict[str, Any] = field(default_factory=dict)
    digest: str | None = None
    """A hash of the corpus row, which a job stores so that it can detect a change when it resumes."""
    edit_settings: EditSettings = field(default_factory=EditSettings)
    """The edits. Their tensors are arrays here, not paths."""

    @property
    def video(self) -> Video | None:
        return next((image for image in self.images if isinstance(image, Video)), None)

    @property
    def files(self) -> tuple[Any, ...]:
        """Its images and the files of its pages, or else its video's file or frames."""
        if self.video:
            return self.video.files
        return tuple(image.source if isinstance(image, Page) else image for image in self.images)
