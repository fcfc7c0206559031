"""The `embedding` point: the tap and the prompt that an embedding model's authors define."""

import hashlib
import json
import math
import unicodedata
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal

from vlmtap.errors import BadRequestError
from vlmtap.taps.parser import Tap, parse_tap
from vlmtap.types.request import ImageSlot, Message, Prompt, Request
from vlmtap.types.settings import DEFAULT_PROMPT

if TYPE_CHECKING:
    import PIL.Image

EMBEDDING = "embedding"
EMBEDDING_POINTS = (EMBEDDING, f"{EMBEDDING}.query", f"{EMBEDDING}.document")

Role = Literal["query", "document"]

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
class PromptTemplates:
    """Raw prompts for each kind of input, or None for a kind that the authors do not define.

    They may contain `{instruction}`, `{images}` and `{text}`.
    """

    text: str | None = None
    image: str | None = None
    both: str | None = None
    instruction: str = ""
    """The default instruction. A request's system message replaces it."""


@dataclass(frozen=True)
class EmbeddingRecipe:
    """How a checkpoint's authors compute its embedding: the prompts, the preprocessing and the tap."""

    tap: str
    query: PromptTemplates
    document: PromptTemplates
    image_mark: str = ""
    """The placeholder that is written once for each image in `{images}`."""
    chat: dict[str, Any] | None = None
    """If set, the chat template is applied with these arguments, and the raw prompts are not used."""
    flat_positions: bool = False
    """The authors' code gives Qwen-VL's image tokens the rotary positions of text."""
    processor_args: dict[str, Any] = field(default_factory=dict)
    most_tokens: int | None = None
    """The length past which the authors' code truncates a prompt."""
    takes_images: bool = True
    resizing: ResizeRule | None = None
    """The authors' code resizes each image with Pillow, before the processor sees it."""
    tidies_turns: bool = False
    """The authors' code puts the images before the text, and ends the instruction with a full stop."""
    video_sampling: str | None = None
    """A description of how the authors' code samples frames, if the processor's default differs."""

    @property
    def digest(self) -> str:
        """A hash of the recipe. Stores record it, so a new field must count only when it is set."""
        fields = {name: value for name, value in asdict(self).items() if value}
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:32]

    def expand(self, tap: Tap) -> Tap:
        """Return the authors' tap, followed by the selections and operations of the user's tap."""
        own = parse_tap(self.tap)
        if own.one_row and tap.selections:
            raise BadRequestError(f"tap '{tap}': this model's embedding is one vector; select no tokens")
        selections = (*own.selections, *tap.selections)
        return replace(own, selections=selections, ops=own.ops + tap.ops, has_pool_field=False)

    def role(self, request: Request) -> Role | None:
        """Whether the request is a query or a document. None if it does not tap the embedding."""
        unnamed: Role = "query" if self.takes_images and not request.images else "document"
        named: dict[str, Role] = dict(zip(EMBEDDING_POINTS, (unnamed, "query", "document"), strict=True))
        roles = {named[point] for point in embedding_points(request.taps)}
        if len(roles) > 1:
            raise BadRequestError("a query and a document have different prompts; send a request for each")
        return next(iter(roles), None)

    def resized(self, picture: "PIL.Image.Image", processor_args: Mapping[str, Any]) -> "PIL.Image.Image":
        """Resize a picture as the authors' code does, unless the user's `processor_args` set a size."""
        if self.resizing is None or any(name in processor_args for name in _SIZE_ARGS):
            return picture
        return picture.resize(self.resizing.size_for(*picture.size))

    def template_args(self, role: Role) -> dict[str, Any]:
        return {"add_generation_prompt": False, "task": role, **(self.chat or {})}

    def prompt(self, request: Request, role: Role) -> Prompt:
        """Rewrite the request's messages as the authors' prompt. A raw prompt or token ids stay unchanged."""
        if not isinstance(request.prompt, tuple):
            return request.prompt
        *system, turn = request.prompt
        if turn.role != "user" or [one.role for one in system] not in ([], ["system"]):
            raise BadRequestError(
                "an embedding takes one user turn and at most a system message; drop other turns, "
                "the prefill and the answer (in a job, add --answer-column none)"
            )
        templates = self.query if role == "query" else self.document
        instruction = _text_of(system[0]) if system else templates.instruction
        if request.images and _text_of(turn) in (DEFAULT_PROMPT, ""):
            turn = Message("user", (ImageSlot(),) * len(request.images))
        video = request.video
        chosen = video is None or video.fps or video.frames or isinstance(video.source, tuple)
        if self.video_sampling and not chosen:
            raise BadRequestError(
                f"this model's authors embed a video from {self.video_sampling}; give fps or frames"
            )
        if self.tidies_turns:
            turn = Message("user", tuple(sorted(turn.content, key=lambda part: isinstance(part, str))))
            instruction = _with_full_stop(instruction.strip() or templates.instruction)
        if self.chat is not None:
            return (Message("system", (instruction,)), turn) if instruction else (turn,)
        if video:
            raise BadRequestError("this model's authors define no prompt for a video; send a raw prompt")
        text, count = _text_of(turn), len(request.images)
        kind = "both" if text and count else "image" if count else "text"
        if (template := getattr(templates, kind)) is None:
            given = {"both": "an image with a text", "image": "an image alone", "text": "a text alone"}[kind]
            raise BadRequestError(f"this model's authors define no {role} that is {given}; send a raw prompt")
        if system and "{instruction}" not in template:
            raise BadRequestError("this model's embedding prompt has no place for a system message; drop it")
        return template.format(instruction=instruction, images=self.image_mark * count, text=text)


@lru_cache(256)
def embedding_points(taps: tuple[str, ...]) -> frozenset[str]:
    return frozenset(parse_tap(tap).point for tap in taps).intersection(EMBEDDING_POINTS)


def is_embedding(tap: str) -> bool:
    return bool(embedding_points((tap,)))


def as_query(tap: str) -> str:
    """Turn a store's `embedding` tap into the tap for its queries. Any other tap is returned unchanged.

    A selection such as `image` applies only to the documents, so the query gets `all` in its place.
    """
    if not is_embedding(tap):
        return tap
    parsed = parse_tap(tap)
    kept = ("last",) * ("last" in parsed.selections) or ("all",) * bool(parsed.selections)
    return str(replace(parsed, point=f"{EMBEDDING}.query", selections=kept))


def _with_full_stop(text: str) -> str:
    return text if not text or unicodedata.category(text[-1]).startswith("P") else f"{text}."


def _text_of(turn: Message) -> str:
    return "".join(part for part in turn.content if isinstance(part, str))
