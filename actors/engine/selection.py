"""Resolves a tap's selections, such as `image/sample8`, into positions."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vlmtap.actors.preprocess.layout import PromptLayout
from vlmtap.actors.protocol import Space
from vlmtap.errors import BadRequestError
from vlmtap.taps.parser import Box, Indices, Match, Sample, Selection, Slice, keeps_only_prompt


@dataclass(frozen=True)
class PointPositions:
    """The positions that a point has for one request's prompt, before any token is generated."""

    count: int
    groups: dict[str, np.ndarray]
    """The positions of each named selection: `image`, `answer`, `cls` or `patches`."""
    sample_key: str
    """Seeds `sampleK`."""
    absent: np.ndarray | None = None
    """Positions at which the point has no row."""

    @classmethod
    def of(cls, layout: PromptLayout, space: Space, sample_key: str) -> "PointPositions":
        if space == "tokens":
            groups = {"image": layout.image_positions, "answer": layout.answer_positions}
            return cls(len(layout.token_ids), groups, sample_key)
        _, tile, row, _ = layout.patches(space).T
        groups = {"cls": np.flatnonzero((tile >= 0) & (row < 0)), "patches": np.flatnonzero(row >= 0)}
        return cls(len(tile), groups, sample_key)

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


def candidates(
    chain: Sequence[Selection], rows: PointPositions, most_generated: int
) -> tuple[np.ndarray, bool]:
    """Return every position that `select` could keep, wherever generation stops, and a flag.

    The flag is true if the prompt positions among them are certain to be kept.
    """
    kept = rows.every(most_generated)
    certain = True
    open_ended = most_generated > 0
    for selection in chain:
        counts_rows = isinstance(selection, Slice | Sample) or selection in ("last", "last_step")
        if selection == "last_step" and open_ended and certain:
            kept = kept[max(np.searchsorted(kept, rows.count) - 1, 0) :]
            certain = False
        elif not counts_rows or (certain and (not open_ended or selection == "last")):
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
        case Indices() | Match() | Box():
            raise BadRequestError(f"the selection {selection} is not available yet")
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
