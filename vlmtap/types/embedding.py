"""The `embedding` point: the tap and the prompt that an embedding model's authors define."""

import unicodedata
from dataclasses import dataclass, replace
from typing import Any

from vlmtap.errors import BadRequestError
from vlmtap.taps.parser import keeps_one_row, parse_tap
from vlmtap.types.recipe import (
    EMBEDDING,
    EMBEDDING_POINTS,
    Recipe,
    Role,
    images_first,
    recipe_points,
    text_of,
)
from vlmtap.types.request import ImageSlot, Message, Prompt, Request
from vlmtap.types.settings import DEFAULT_PROMPT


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
class EmbeddingRecipe(Recipe):
    """How a checkpoint's authors compute its embedding. With `chat`, the raw prompts are not used."""

    point = EMBEDDING
    spellings = EMBEDDING_POINTS

    query: PromptTemplates
    document: PromptTemplates
    image_mark: str = ""
    """The placeholder that is written once for each image in `{images}`."""
    tidies_turns: bool = False
    """The authors' code puts the images before the text, and ends the instruction with a full stop."""
    strips_text: bool = False
    """The authors' code removes the white space around the text."""

    def role(self, request: Request) -> Role | None:
        """Whether the request is a query or a document. None if it does not tap the embedding."""
        unnamed: Role = "query" if self.takes_images and not request.images else "document"
        named: dict[str, Role] = dict(zip(EMBEDDING_POINTS, (unnamed, "query", "document"), strict=True))
        roles = {named[point] for point in recipe_points(request.taps) if point in named}
        if len(roles) > 1:
            raise BadRequestError("a query and a document have different prompts; send a request for each")
        return next(iter(roles), None)

    def template_args(self, role: Role) -> dict[str, Any]:
        return {"task": role} | super().template_args(role)

    def prompt(self, request: Request, role: Role, tokenizer: Any = None) -> Prompt:
        if not isinstance(request.prompt, tuple):
            return request.prompt
        *system, turn = request.prompt
        if turn.role != "user" or [one.role for one in system] not in ([], ["system"]):
            raise BadRequestError(
                "an embedding takes one user turn and at most a system message; drop other turns, "
                "the prefill and the answer (in a job, add --answer-column none)"
            )
        templates = self.query if role == "query" else self.document
        instruction = text_of(system[0]) if system else templates.instruction
        if request.images and text_of(turn) in (DEFAULT_PROMPT, ""):
            turn = Message("user", (ImageSlot(),) * len(request.images))
        self.check_video(request)
        if self.tidies_turns:
            turn = images_first(turn)
            instruction = _with_full_stop(instruction.strip() or templates.instruction)
        if self.chat is not None:
            return (Message("system", (instruction,)), turn) if instruction else (turn,)
        if request.video:
            raise BadRequestError("this model's authors define no prompt for a video; send a raw prompt")
        text, count = text_of(turn), len(request.images)
        if self.strips_text:
            text = text.strip()
        kind = "both" if text and count else "image" if count else "text"
        if (template := getattr(templates, kind)) is None:
            given = {"both": "an image with a text", "image": "an image alone", "text": "a text alone"}[kind]
            raise BadRequestError(f"this model's authors define no {role} that is {given}; send a raw prompt")
        if system and "{instruction}" not in template:
            raise BadRequestError("this model's embedding prompt has no place for a system message; drop it")
        return template.format(instruction=instruction, images=self.image_mark * count, text=text)


def is_embedding(tap: str) -> bool:
    return not recipe_points((tap,)).isdisjoint(EMBEDDING_POINTS)


def as_query(tap: str) -> str:
    """Turn a store's `embedding` tap into the tap for its queries. Any other tap is returned unchanged.

    A selection such as `image` applies only to the documents, so the query gets `all` in its place. A
    selection of one token, such as `last` or `0`, is kept.
    """
    if not is_embedding(tap):
        return tap
    parsed = parse_tap(tap)
    kept = tuple(filter(keeps_one_row, parsed.selections))[:1] or ("all",) * bool(parsed.selections)
    return str(replace(parsed, point=f"{EMBEDDING}.query", selections=kept))


def _with_full_stop(text: str) -> str:
    return text if not text or unicodedata.category(text[-1]).startswith("P") else f"{text}."
