"""What an engine is asked, whichever route the question came by."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from vlmtap.settings import Editing, Sampling
from vlmtap.taps import DEFAULT_TAP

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


Image = np.ndarray | bytes | ImageFile | Embeddings
"""Decoded `[height, width, 3]` uint8 RGB pixels, an image file or its bytes, or embeddings."""

Prompt = tuple[Message, ...] | str | list[int]
"""Turns for the chat template, raw text, or token ids."""


@dataclass(frozen=True)
class Request:
    id: str
    prompt: Prompt
    images: tuple[Image, ...] = ()
    taps: tuple[str, ...] = (DEFAULT_TAP,)
    sampling: Sampling = field(default_factory=Sampling)
    meta: dict[str, Any] = field(default_factory=dict)
    digest: str | None = None
    """Of the corpus's row, which a job stores to see later whether the row has changed."""
    editing: Editing = field(default_factory=Editing)
    """Its tensors are loaded."""
