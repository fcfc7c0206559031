"""What the points `embedding` and `score` share. Each stands for a tap and a prompt of a model's authors."""

import hashlib
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from vlmtap.errors import BadRequestError
from vlmtap.taps.parser import Tap, parse_tap
from vlmtap.types.request import Message, Prompt, Request

if TYPE_CHECKING:
    import PIL.Image

EMBEDDING = "embedding"
EMBEDDING_POINTS = (EMBEDDING, f"{EMBEDDING}.query", f"{EMBEDDING}.document")
SCORE = "score"

Role = Literal["query", "document", "scored"]
"""What a request is to the model: a query or a document to embed, or an input to score."""

_SIZE_ARGS = ("size", "min_pixels", "max_pixels", "do_resize")


@dataclass(frozen=True)
class ResizeRule:
    """Qwen-VL's rule for an image's size: sides that are multiples of `factor`, and an area within bounds."""

    factor: int
    min_tokens: int
    max_tokens: int
    """A token is a square of `factor` pixels a side."""

    @property
    def processor_args(self) -> dict[str, Any]:
        area = self.factor**2
        return {"size": {"shortest_edge": self.min_tokens * area, "longest_edge": self.max_tokens * area}}

    def size_for(self, width: int, height: int) -> tuple[int, int]:
        """Return the resized width and height.

        transformers' `smart_resize` is not used, because it differs from the authors' code for a side below
        half a token.
        """
        factor, sides = self.factor, (width, height)
        tokens = [max(1, round(side / factor)) for side in sides]
        if math.prod(tokens) > self.max_tokens:
            shrink = math.sqrt(width * height / (self.max_tokens * factor**2))
            tokens = [max(1, math.floor(side / shrink / factor)) for side in sides]
        elif math.prod(tokens) < self.min_tokens:
            grow = math.sqrt(self.min_tokens * factor**2 / (width * height))
            tokens = [math.ceil(side * grow / factor) for side in sides]
        return tokens[0] * factor, tokens[1] * factor


@dataclass(frozen=True)
class Recipe(ABC):
    """How a checkpoint's authors compute its output: the prompt, the preprocessing and the tap."""

    point: ClassVar[str]
    spellings: ClassVar[tuple[str, ...]]
    """Every name under which a tap asks for this output."""

    tap: str
    _: KW_ONLY
    chat: dict[str, Any] | None = None
    """If set, the chat template is applied with these arguments."""
    flat_positions: bool = False
    """The authors' code gives Qwen-VL's image tokens the rotary positions of text."""
    processor_args: dict[str, Any] = field(default_factory=dict)
    most_tokens: int | None = None
    """The length past which the authors' code truncates a prompt."""
    takes_images: bool = True
    resizing: ResizeRule | None = None
    """The authors' code resizes each image with Pillow, before the processor sees it."""
    video_sampling: str | None = None
    """A description of how the authors' code samples frames, if the processor's default differs."""
    padding_token: int | None = None
    """The authors' code reads the last token that is not this one."""

    @abstractmethod
    def role(self, request: Request) -> Role | None:
        """What the request is to this model. None if it does not tap the recipe's point."""

    @abstractmethod
    def prompt(self, request: Request, role: Role, tokenizer: Any = None) -> Prompt:
        """Rewrite the request's messages as the authors' prompt. A raw prompt or token ids stay unchanged."""

    @property
    def digest(self) -> str:
        """A hash of the recipe. Stores record it, so a new field must count only when it is set."""
        fields = {name: value for name, value in asdict(self).items() if value}
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:32]

    def expand(self, tap: Tap) -> Tap:
        """Return the authors' tap, followed by the selections and operations of the user's tap."""
        own = parse_tap(self.tap)
        if own.one_row and tap.selections:
            raise BadRequestError(f"tap '{tap}': this model's {self.point} is one vector; select no tokens")
        selections = (*own.selections, *tap.selections)
        return replace(own, selections=selections, ops=own.ops + tap.ops, has_pool_field=False)

    def resized(self, picture: "PIL.Image.Image", processor_args: Mapping[str, Any]) -> "PIL.Image.Image":
        """Resize a picture as the authors' code does, unless the user's `processor_args` set a size."""
        if self.resizing is None or any(name in processor_args for name in _SIZE_ARGS):
            return picture
        return picture.resize(self.resizing.size_for(*picture.size))

    def template_args(self, role: Role) -> dict[str, Any]:
        return {"add_generation_prompt": False, **(self.chat or {})}

    def unpadded_length(self, token_ids: Sequence[int]) -> int:
        """The length of a prompt without the padding tokens at its end, which no earlier token sees."""
        length = len(token_ids)
        while length > 1 and token_ids[length - 1] == self.padding_token:
            length -= 1
        return length

    def check_video(self, request: Request) -> None:
        """Refuse a video whose frames the processor would choose differently from the authors' code."""
        video = request.video
        chosen = video is None or video.fps or video.frames or isinstance(video.source, tuple)
        if self.video_sampling and not chosen:
            raise BadRequestError(
                f"this model's authors read a video at {self.video_sampling}; give fps or frames"
            )


@lru_cache(256)
def recipe_points(taps: tuple[str, ...]) -> frozenset[str]:
    """The points among these taps that bring their own prompt."""
    return frozenset(parse_tap(tap).point for tap in taps).intersection((*EMBEDDING_POINTS, SCORE))


def accepted_args(template_args: Mapping[str, Any], template: object) -> dict[str, Any]:
    """Drop the arguments that the chat template does not read, since transformers warns of them."""
    text = str(template_args.get("chat_template", template))
    return {name: value for name, value in template_args.items() if name == "chat_template" or name in text}


def text_of(turn: Message) -> str:
    return "".join(part for part in turn.content if isinstance(part, str))


def images_first(turn: Message) -> Message:
    return replace(turn, content=tuple(sorted(turn.content, key=lambda part: isinstance(part, str))))
