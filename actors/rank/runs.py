"""One step's cuts of one form, end to end, so that one kernel serves all requests."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from vlmtap.actors.protocol import Piece
from vlmtap.actors.rank.ledger import Cut, Debt, Form
from vlmtap.actors.rank.operations import projection_length
from vlmtap.taps import Op


@dataclass(eq=False)
class Part:
    """The rows of a run that are taken at once."""

    rows: np.ndarray
    """Where they are in the tensor that a hook sees."""
    debts: list[Debt]
    pieces: list[Piece]
    """One for each of `debts`."""
    plans: dict[object, Any] = field(default_factory=dict)
    """What one layer worked out for these rows, for the others."""

    @cached_property
    def counts(self) -> np.ndarray:
        return np.array([piece.count for piece in self.pieces])

    @cached_property
    def totals(self) -> np.ndarray:
        return np.array([len(debt.positions) for debt in self.debts])

    @cached_property
    def targets(self) -> np.ndarray:
        return np.concatenate(
            [
                np.frombuffer(debt.want.targets or b"", np.int64)[piece.first :][: piece.count]
                for debt, piece in zip(self.debts, self.pieces, strict=True)
            ]
        )

    @cached_property
    def partial(self) -> list[int]:
        """The places of the pieces that are less than their whole want."""
        return [n for n, debt in enumerate(self.debts) if self.pieces[n].count < len(debt.positions)]

    @cached_property
    def ending(self) -> np.ndarray:
        """The places of the pieces that end their want."""
        pairs = zip(self.debts, self.pieces, strict=True)
        return np.flatnonzero([piece.first + piece.count == len(debt.positions) for debt, piece in pairs])

    def ended(self, at_once: int) -> list[tuple[np.ndarray, list[Piece]]]:
        """Those, so many at a time, each with a piece that stands for its whole want."""
        if at_once not in self.plans:
            self.plans[at_once] = [
                (
                    places,
                    [Piece(d.key, d.number, 0, len(d.positions)) for d in (self.debts[n] for n in places)],
                )
                for start in range(0, len(self.ending), at_once)
                for places in [self.ending[start : start + at_once]]
            ]
        return self.plans[at_once]


class Run:
    def __init__(self, form: Form, cuts: list[Cut]) -> None:
        self.form, self.cuts = form, cuts
        self._rows = np.concatenate([cut.rows for cut in cuts])
        self._bounds = np.cumsum([0, *(len(cut.rows) for cut in cuts)])
        self._parts: dict[tuple[int, int, int], list[Part]] = {}

    @cached_property
    def projection(self) -> tuple[Op, ...]:
        """The costly start of its operations, if they have one."""
        return self.form.before[: projection_length(self.form.before)]

    @cached_property
    def sharing_key(self) -> object:
        """Equal for runs that apply the same projection to the same rows, and that the same ranks run."""
        if not self.projection:
            return self
        return self.projection, self._rows.tobytes(), self.form.joins, self.form.collective

    @cached_property
    def longest(self) -> int:
        """The length of the longest sequence that ends at one of its rows."""
        return max(int(cut.debt.positions[cut.first + len(cut.rows) - 1]) for cut in self.cuts) + 1

    def parts(self, seen: int, count: int, at_once: int) -> list[Part]:
        """Of a call that shows `count` rows of the batch, after `seen` in earlier calls."""
        if (call := (seen, count, at_once)) not in self._parts:
            here = np.flatnonzero((self._rows >= seen) & (self._rows < seen + count))
            self._parts[call] = [
                self._part(here[n : n + at_once], seen) for n in range(0, len(here), at_once)
            ]
        return self._parts[call]

    def _part(self, places: np.ndarray, seen: int) -> Part:
        """A cut's rows ascend, so they come in its own order."""
        bounds = places.searchsorted(self._bounds)
        owners = np.flatnonzero(counts := np.diff(bounds))
        skipped = places[bounds[owners]] - self._bounds[owners]
        cuts = [self.cuts[owner] for owner in owners.tolist()]
        pieces = [
            Piece(cut.debt.key, cut.debt.number, cut.first + before, count)
            for cut, before, count in zip(cuts, skipped.tolist(), counts[owners].tolist(), strict=True)
        ]
        return Part(self._rows[places] - seen, [cut.debt for cut in cuts], pieces)
