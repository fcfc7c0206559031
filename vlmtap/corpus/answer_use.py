"""Decides from a job's taps and edits whether a row's answer is part of the model's input or only a label.

An answer that is appended by mistake puts the last token after the label, and a probe then reads it back.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from vlmtap.taps.edits import parse_edit
from vlmtap.taps.parser import DEFAULT_TAP, Box, Match, Selection, Tap, counts_from_the_end, parse_tap

IMAGE_POINTS = ("vision.", "projector", "image_embeds")
_SELECTIONS_PAST_THE_QUESTION = {"last", "last_step", "prompt", "text", "generated"}


@dataclass(frozen=True)
class AnswerUse:
    """How a job's taps and edits depend on a supplied answer."""

    selected: bool = False
    """Whether a tap or an edit selects the answer's tokens."""
    affected: str | None = None
    """A tap or an edit that does not select them, but would change if an answer were appended."""
    default_tap: bool = False
    """Whether the job names no tap, and so uses the default one."""

    @classmethod
    def of(cls, taps: Sequence[str], edits: Sequence[str]) -> Self:
        tapped = {text: _tapped_tokens(parse_tap(text)) for text in taps or [DEFAULT_TAP]}
        places = {text: parse_edit(text).place for text in edits}
        edited = {text: _names(place.selections) | _names(place.queries) for text, place in places.items()}
        tokens = tapped | edited
        affected = (
            text
            for text, names in tokens.items()
            if "answer" not in names and names & _SELECTIONS_PAST_THE_QUESTION
        )
        return cls(any("answer" in names for names in tokens.values()), next(affected, None), not taps)


def changes_with_answer(tap: str) -> bool:
    """Whether the tap's value can depend on an answer that is appended to the prompt."""
    tokens = _tapped_tokens(parse_tap(tap))
    return bool(tokens) and ("image" not in tokens or "attention" in parse_tap(tap).point)


def _tapped_tokens(tap: Tap) -> set[str]:
    """The selections that a tap makes among the decoder's tokens, with the defaults filled in."""
    if tap.point.startswith(IMAGE_POINTS):
        return set()
    if tap.point.endswith(".attention"):
        return _names(tap.selections) | _names(tap.queries or ["last"])
    names = _names(tap.selections or ["last"])
    # A pool over all tokens would include the answer. Without a pool, each token keeps its own row.
    return {"prompt"} if names == {"all"} and tap.one_row else names


def _names(selections: Sequence[Selection]) -> set[str]:
    """Name the selections. One that has no name is given that of the tokens among which it chooses."""
    names = {"image" if isinstance(one, Box) else str(one) for one in selections}
    open_ended = (one for one in selections if isinstance(one, Match) or counts_from_the_end(one))
    return names | {"prompt"} if "image" not in names and any(open_ended) else names
