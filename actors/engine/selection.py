"""Resolves a tap's selections, such as `image/sample8`, into positions."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from vlmtap.actors.preprocess.layout import PromptLayout
from vlmtap.actors.protocol import Space
from vlmtap.errors import BadRequestError
from vlmtap.taps.parser import (
    Box,
    Indices,
    Match,
    Sample,
    Selection,
    Slice,
    counts_from_the_end,
    keeps_only_prompt,
)

_EDGE = 1e-5
"""A patch's centre that is this near to an edge lies on it, whichever way it was rounded."""


@dataclass(frozen=True)
class PointPositions:
    """The positions that a point has for one request's prompt, before any token is generated."""

    count: int
    groups: dict[str, np.ndarray]
    """The positions of each named selection: `image`, `answer`, `cls` or `patches`."""
    sample_key: str
    """Seeds `sampleK`."""
    matches: Mapping[str, np.ndarray]
    """The positions of each `match`, by its text."""
    centres: Callable[[], np.ndarray]
    """Returns `[count, 2]`: where each position's patch lies in its picture. Only `box` calls it."""
    absent: np.ndarray | None = None
    """Positions at which the point has no row."""

    @classmethod
    def of(cls, layout: PromptLayout, space: Space, sample_key: str) -> "PointPositions":
        centres = partial(layout.centres, space)
        if space == "tokens":
            groups = {"image": layout.image_positions, "answer": layout.answer_positions}
            return cls(len(layout.token_ids), groups, sample_key, layout.matches, centres)
        _, tile, row, _ = layout.patches(space).T
        groups = {"cls": np.flatnonzero((tile >= 0) & (row < 0)), "patches": np.flatnonzero(row >= 0)}
        return cls(len(tile), groups, sample_key, {}, centres)

    def every(self, generated: int) -> np.ndarray:
        """All positions that have a row, after `generated` tokens have been fed back."""
        positions = np.arange(self.count + generated, dtype=np.int64)
        return positions if self.absent is None else np.delete(positions, self.absent)


def select(chain: Sequence[Selection], rows: PointPositions, generated: int = 0) -> np.ndarray:
    """Return the positions that `chain` selects, after `generated` tokens have been fed back."""
    kept = rows.every(generated)
    for selection in chain:
        kept = _narrow(kept, selection, rows)
    return kept


def select_checked(chain: Sequence[Selection], rows: PointPositions, generated: int = 0) -> np.ndarray:
    """Like `select`, but refuse an index that is out of range. `generated` is the most that there can be.

    An index into no rows at all selects nothing, as `image` does in a request without an image.
    """
    kept = rows.every(generated)
    for number, selection in enumerate(chain):
        if isinstance(selection, Indices) and (count := len(kept)):
            written = "/".join(map(str, chain[: number + 1]))
            if wrong := [index for index in selection.values if not -count <= index < count]:
                raise BadRequestError(
                    f"the selection {written} has only {count} rows to choose from in this request, so "
                    f"{wrong[0]} is out of range; use 0 to {count - 1}, or -1 for the last"
                )
            if (np.diff(np.array(selection.values) % count) < 0).any():
                raise BadRequestError(
                    f"the selection {written} has {count} rows to choose from in this request, so its "
                    "indices are not in order; rows keep their order, so count all of them from one end"
                )
        kept = _narrow(kept, selection, rows)
    return kept


def candidates(
    chain: Sequence[Selection], rows: PointPositions, most_generated: int
) -> tuple[np.ndarray, bool]:
    """Return every position that `select` could keep, wherever generation stops, and a flag.

    The flag is true if the prompt positions among them are certain to be kept.
    """
    if any(isinstance(selection, Indices) for selection in chain):
        select_checked(chain, rows, most_generated)
    kept = rows.every(most_generated)
    certain = True
    open_ended = most_generated > 0
    for selection in chain:
        counts_rows = isinstance(selection, Slice | Sample | Indices) or selection in ("last", "last_step")
        from_the_start = isinstance(selection, Indices) and not counts_from_the_end(selection)
        if selection == "last_step" and open_ended and certain:
            kept = kept[max(np.searchsorted(kept, rows.count) - 1, 0) :]
            certain = False
        elif not counts_rows or (certain and (not open_ended or selection == "last" or from_the_start)):
            kept = _narrow(kept, selection, rows)
        else:
            certain = False
        if selection == "before" and open_ended:
            certain = False  # The prompt's last row is kept only if a generated token follows it.
        open_ended = open_ended and not keeps_only_prompt(selection)
    return kept, certain


def _narrow(kept: np.ndarray, selection: Selection, rows: PointPositions) -> np.ndarray:
    """Apply one selection to the positions that are `kept` so far."""
    match selection:
        case Slice(start, stop):
            return kept[start:stop]
        case Sample(count):
            # A hash, not a library's generator, so that the same rows are drawn in every release.
            keys = np.frombuffer(hashlib.shake_256(rows.sample_key.encode()).digest(8 * len(kept)), "<u8")
            return kept[np.sort(np.argsort(keys, kind="stable")[:count])]
        case Indices(values):  # Generation may have ended before an index was reached.
            return np.unique(kept[[index for index in values if -len(kept) <= index < len(kept)]])
        case Match(text):
            return kept[np.isin(kept, rows.matches[text])]
        case Box():
            return kept[np.isin(kept, _inside(selection, rows.centres()))]
        case "all":
            return kept
        case "before":
            return np.intersect1d(kept - 1, rows.every(int(kept.max(initial=rows.count)) - rows.count))
        case "prompt":
            return kept[kept < rows.count]
        case "generated":
            return kept[kept >= rows.count]
        case "last":
            return kept[kept < rows.count][-1:]
        case "last_step":
            return kept[-1:]
        case "text":
            return kept[(kept < rows.count) & ~np.isin(kept, rows.groups["image"])]
        case _:
            return kept[np.isin(kept, rows.groups[selection])]


def _inside(box: Box, centres: np.ndarray) -> np.ndarray:
    """Return the positions whose centre is in the box.

    Its left and top edges count and the other two do not, so boxes that touch share no row.
    """
    nudged = centres + _EDGE
    return np.flatnonzero(((nudged >= (box.left, box.top)) & (nudged < (box.right, box.bottom))).all(1))
