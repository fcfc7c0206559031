"""The `score` point: the output of a reranker's, a reward model's or a classifier's own head."""

import string
from dataclasses import dataclass
from typing import Any, Literal

from vlmtap.errors import BadRequestError
from vlmtap.types.recipe import SCORE, Recipe, Role, images_first, recipe_points, text_of
from vlmtap.types.request import ImageSlot, Message, Prompt, Request
from vlmtap.types.settings import DEFAULT_PROMPT

_PAIR_ROLES = ("query", "document")
_Content = tuple[str | ImageSlot, ...]


@dataclass(frozen=True)
class _Pair:
    instruction: str
    query: Message
    document: Message


@dataclass(frozen=True)
class ScoreRecipe(Recipe):
    """How a checkpoint's authors compute its score."""

    point = SCORE
    spellings = (SCORE,)

    reranks: bool = False
    """It scores only pairs of a query and a document. Other models also score a text or a conversation."""
    pair_format: Literal["tokenizer", "roles", "template"] = "tokenizer"
    """What joins a pair: the tokenizer, a chat template that knows the two roles, or `template`."""
    template: str = ""
    """The raw prompt or, with `chat`, the user turn. It has `{instruction}`, `{query}` and `{document}`."""
    system: str = ""
    """The system message that goes before that user turn."""
    instruction: str = ""
    """The default instruction. A request's system message replaces it."""
    empty_text: str = ""
    """What `template` gets in place of a query or a document that is empty."""

    def role(self, request: Request) -> Role | None:
        return "scored" if SCORE in recipe_points(request.taps) else None

    def prompt(self, request: Request, role: Role, tokenizer: Any = None) -> Prompt:
        turns = request.prompt
        if not isinstance(turns, tuple):
            return turns
        self.check_video(request)
        if not (self.reranks or _has_pair_roles(turns)):
            is_text = [turn.role for turn in turns] == ["user"] and not request.images
            return text_of(turns[0]) if is_text else turns
        pair = self._read_pair(turns)
        if self.chat is not None:
            return self._as_chat(pair)
        if request.images:
            raise BadRequestError("this model's authors define a score only for two texts; send no images")
        query, document = text_of(pair.query), text_of(pair.document)
        if self.pair_format == "template":
            return self.template.format(instruction=pair.instruction, query=query, document=document)
        return list(tokenizer(pair.instruction + query, document)["input_ids"])

    def _read_pair(self, turns: tuple[Message, ...]) -> _Pair:
        """Find the query and the document. In one user turn, they are the text and the images."""
        instruction = self.instruction
        if turns and turns[0].role == "system":
            instruction, turns = text_of(turns[0]) or instruction, turns[1:]
        roles = tuple(turn.role for turn in turns)
        if roles == _PAIR_ROLES:
            return _Pair(instruction, *turns)
        if roles == ("user",):
            query, images = text_of(turns[0]), turns[0].content.count(ImageSlot())
            if images and query not in (DEFAULT_PROMPT, ""):
                return _Pair(instruction, *pair_prompt(query, document_images=images))
        raise BadRequestError(
            "a score needs a query and a document; send two messages with the roles query and document, "
            "or the query as the prompt and the document as an image (in a job, add --answer-column none)"
        )

    def _as_chat(self, pair: _Pair) -> tuple[Message, ...]:
        if self.pair_format == "roles":
            system = [Message("system", (pair.instruction,))] if pair.instruction else []
            return (*system, pair.query, pair.document)
        fields: dict[str, _Content] = {"instruction": (pair.instruction,)}
        for turn in (pair.query, pair.document):
            fields[turn.role] = tuple(filter(None, images_first(turn).content)) or (self.empty_text,)
        content: _Content = ()
        for text, name, _, _ in string.Formatter().parse(self.template):
            content += (text, *fields[name]) if name else (text,)
        return Message("system", (self.system,)), Message("user", content)


def is_score(tap: str) -> bool:
    """Whether a tap reads the point `score`, whatever its name and operations."""
    return SCORE in recipe_points((tap,))


def pair_prompt(
    query: str,
    document: str = "",
    *,
    query_images: int = 0,
    document_images: int = 0,
    instruction: str | None = None,
) -> tuple[Message, ...]:
    """Return the messages that ask for a document's score. The request lists the query's images first."""

    def content(text: str, images: int) -> _Content:
        slots = (ImageSlot(),) * images
        return (*slots, text) if text or not slots else slots

    system = [] if instruction is None else [Message("system", (instruction,))]
    return (
        *system,
        Message("query", content(query, query_images)),
        Message("document", content(document, document_images)),
    )


def refuse_pair(prompt: Prompt) -> None:
    """Refuse a query and a document where no score is asked for, since a chat template may drop them."""
    if isinstance(prompt, tuple) and _has_pair_roles(prompt):
        raise BadRequestError(
            "the roles query and document are for the tap score; add it, or use the role user"
        )


def _has_pair_roles(turns: tuple[Message, ...]) -> bool:
    return any(turn.role in _PAIR_ROLES for turn in turns)
