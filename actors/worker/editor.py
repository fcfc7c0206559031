"""Applies edits during the forward pass.

Rows are chosen by position alone, so a row that is recomputed after preemption is edited again. An edit is
encoded as a *recipe*: one float32 row that holds its vector, then the factors `scale`, `add` and `ablate` of
its `EditSpec`.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from vlmtap.actors.families.table import Terms
from vlmtap.actors.protocol import CaptureFailure, CapturePlan, Space, space_of
from vlmtap.actors.worker.device import rows_at_once, upload
from vlmtap.actors.worker.tracker import BatchSegment, RowCounter

_FACTORS = 3
"""The number of factors at the end of a recipe."""


def apply_recipes(rows: torch.Tensor, recipes: torch.Tensor) -> torch.Tensor:
    """Apply recipes `[rows, width + 3]` to rows `[rows, width]`. The arithmetic is in float32."""
    vectors, (scale, add, ablate) = recipes[:, :-_FACTORS], recipes[:, -_FACTORS:].split(1, dim=1)
    wide = rows.float()
    along = (wide * vectors).sum(1, keepdim=True)
    return (scale * wide + vectors * (add - ablate * along)).to(rows.dtype)


def change_in_graph(terms: Terms, recipes: torch.Tensor, choices: torch.Tensor) -> None:
    """Edit `terms` in place, in a form that `torch.compile` can trace.

    `choices` is `[slots, rows]`. It holds an index into `recipes`, or 0 to leave the row exactly as it is.
    """
    # A slice here would specialise the graph to one number of rows.
    choices = choices[:, torch.arange(terms[0].shape[0], device=choices.device)]
    rows = old = _summed(terms)
    for slot in range(len(choices)):
        rows = torch.where(choices[slot, :, None] > 0, apply_recipes(rows, recipes[choices[slot]]), rows)
    for term, new in zip(terms, _as_terms(terms, old, rows), strict=True):
        term.copy_(new)


def _summed(terms: Terms) -> torch.Tensor:
    return terms[0] if len(terms) == 1 else terms[0] + terms[1]


def _as_terms(terms: Terms, old: torch.Tensor, new: torch.Tensor) -> list[torch.Tensor]:
    """Given `terms` that sum to `old`, return terms that sum to `new`.

    An unchanged value keeps its original terms. The next norm adds them in float32, so replacing them with
    their rounded sum would change its input.
    """
    if len(terms) == 1:
        return [new]
    same = _equal(new, old)
    return [torch.where(same, terms[0], 0), torch.where(same, terms[1], new)]


# A custom operator gets values that are rounded to their dtype. A fused kernel would compare in float32.
@torch.library.custom_op("vlmtap::equal", mutates_args=())
def _equal(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return first == second


_equal.register_fake(lambda first, second: torch.empty_like(first, dtype=torch.bool))


class EditSlots:
    """The static tensors from which a compiled graph reads each step's edits.

    A point has one slot for each edit that a single request may make there. `change_in_graph` describes the
    tensors.
    """

    def __init__(
        self, counts: dict[str, int], tokens: int, recipes: int, width: int, device: torch.device
    ) -> None:
        self.recipes = torch.zeros(1 + recipes if counts else 0, width + _FACTORS, device=device)
        self.choices = {
            point: torch.zeros(count, tokens, dtype=torch.int32, device=device)
            for point, count in counts.items()
        }
        self._used: list[str] = []

    def fill(self, active: "dict[str, _PointEdits]") -> None:
        """Replace the previous step's edits with those of the next."""
        while self._used:
            self.choices[self._used.pop()].zero_()
        start, device = 1, self.recipes.device
        for point, edits in active.items():
            choices = np.zeros(self.choices[point].shape, np.int32)
            for slot, one in edits.by_slot.items():
                rows, picks, recipes = one.joined()
                choices[slot, rows] = start + picks
                self.recipes[start : (start := start + len(recipes))] = upload(recipes, device)
            self.choices[point].copy_(upload(choices, device))
            self._used.append(point)


@dataclass(frozen=True)
class _Edit:
    """One decoded `EditSpec`."""

    point: str
    slot: int
    """How many of the request's edits of this point come before it."""
    positions: np.ndarray
    vectors: np.ndarray
    factors: tuple[float, float, float]


@dataclass
class _SlotEdits:
    """The edits that share one slot in one batch. They belong to different requests, so their rows differ."""

    rows: list[np.ndarray] = field(default_factory=list)
    picks: list[np.ndarray] = field(default_factory=list)
    recipes: list[np.ndarray] = field(default_factory=list)
    count: int = 0

    def add(self, change: _Edit, first: int, rows: np.ndarray) -> None:
        vectors = change.vectors if len(change.vectors) == 1 else change.vectors[first : first + len(rows)]
        factors = np.tile(np.array(change.factors, np.float32), (len(vectors), 1))
        self.rows.append(rows)
        self.picks.append(self.count + np.arange(len(rows)) % len(vectors))
        self.recipes.append(np.hstack([vectors, factors]))
        self.count += len(vectors)

    def joined(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the batch rows to edit, each row's index into the recipes, and the recipes."""
        return np.concatenate(self.rows), np.concatenate(self.picks), np.concatenate(self.recipes)


@dataclass
class _PointEdits(RowCounter):
    """The edits to make at one point in the current batch, by slot, and the keys of their requests."""

    by_slot: dict[int, _SlotEdits] = field(default_factory=lambda: defaultdict(_SlotEdits))
    keys: set[int] = field(default_factory=set)
    failure: str | None = None


class Editor:
    """Holds the edits of the running requests, and applies them when a hook calls `change`."""

    def __init__(self, widths: dict[str, int] | None = None, slots: EditSlots | None = None) -> None:
        """`widths` holds the points that this rank can edit. A compiled decoder is edited through `slots`."""
        self._widths, self._slots = widths or {}, slots
        self._edits: dict[int, dict[Space, list[_Edit]]] = {}
        self._active: dict[str, _PointEdits] = {}

    def __len__(self) -> int:
        return len(self._edits)

    def open(self, capture_plan: CapturePlan) -> None:
        changes: dict[Space, list[_Edit]] = defaultdict(list)
        earlier: Counter[str] = Counter()
        for change in capture_plan.changes:
            if (point := change.point) in self._widths:
                positions = np.frombuffer(capture_plan.blobs[change.rows], np.int64)
                vectors = np.frombuffer(capture_plan.blobs[change.vectors], np.float32).reshape(
                    -1, self._widths[point]
                )
                factors = change.scale, change.add, change.ablate
                changes[space_of(point)].append(_Edit(point, earlier[point], positions, vectors, factors))
                earlier[point] += 1
        if changes:
            self._edits[capture_plan.key] = changes

    def close(self, key: int) -> None:
        self._edits.pop(key, None)

    def expect(self, space: Space, segments: Sequence[BatchSegment]) -> None:
        """Work out which rows of the next batch to edit."""
        expected, active = sum(segment.count for segment in segments), {}
        for segment in segments:
            for change in self._edits.get(segment.key, {}).get(space, ()):
                first, stop = change.positions.searchsorted(
                    [segment.position, segment.position + segment.count]
                )
                if first < stop:
                    if change.point not in active:
                        active[change.point] = _PointEdits(expected, per_token=space == "tokens")
                    rows = change.positions[first:stop] + (segment.offset - segment.position)
                    active[change.point].by_slot[change.slot].add(change, first, rows)
                    active[change.point].keys.add(segment.key)
        if space == "tokens" and self._slots is not None:
            self._slots.fill(active)
        else:
            self._active |= active

    def is_active(self, point: str) -> bool:
        return point in self._active

    def change(self, point: str, *terms: torch.Tensor) -> None:
        """Edit the sum of `terms` in place.

        An edited value goes into the last term, and zero into the other.
        """
        active = self._active[point]
        flat = [term.view(-1, term.shape[-1]) for term in terms]
        (count, width), device = flat[0].shape, flat[0].device
        for _, one in sorted(active.by_slot.items()):
            rows, picks, recipes = one.joined()
            here = np.flatnonzero((rows >= active.seen) & (rows < active.seen + count))
            for start in range(0, len(here), at_once := rows_at_once(width)):
                places = here[start : start + at_once]
                used, choices = np.unique(picks[places], return_inverse=True)
                index = upload(rows[places] - active.seen, device)
                taken = [term[index] for term in flat]
                old = _summed(taken)
                new = apply_recipes(old, upload(recipes[used], device)[upload(choices, device)])
                for term, values in zip(flat, _as_terms(taken, old, new), strict=True):
                    term[index] = values
        active.saw(count)

    def fail(self, cause: str, point: str) -> None:
        self._active[point].failure = cause

    def check_row_counts(self, per_token: bool) -> list[CaptureFailure]:
        """End the batch, and return a failure for each request whose edits were not all applied."""
        ended = {
            point: self._active.pop(point)
            for point in list(self._active)
            if self._active[point].per_token == per_token
        }
        causes = {point: active.failure or active.miscount(point) for point, active in ended.items()}
        return [
            CaptureFailure(key, cause)
            for point, cause in causes.items()
            if cause
            for key in ended[point].keys
        ]
