"""Applies edits during the forward pass.

Rows are chosen by position alone, so a row that is recomputed after preemption is edited again. An `EditSpec`
is encoded as a *recipe*: one float32 row that holds its factors `scale`, `add` and `ablate`, then its vector.
The vector has NaN in each column that the edit leaves alone.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

import numpy as np
import torch

from vlmtap.actors.families.table import Terms
from vlmtap.actors.protocol import (
    BlockSpec,
    CaptureFailure,
    CapturePlan,
    ClampSpec,
    EditSpec,
    Space,
    SubspaceSpec,
    space_of,
)
from vlmtap.actors.worker.device import rows_at_once, upload
from vlmtap.actors.worker.operations import Operations
from vlmtap.actors.worker.tracker import BatchSegment, ColumnShard, RowCounter

_FACTORS = 3
"""The number of factors at the start of a recipe."""


def apply_recipes(rows: torch.Tensor, recipes: torch.Tensor) -> torch.Tensor:
    """Apply recipes `[rows, 3 + width or more]` to rows `[rows, width]`. The arithmetic is in float32."""
    scale, add, ablate = recipes[:, :_FACTORS].split(1, dim=1)
    vectors, wide = recipes[:, _FACTORS : _FACTORS + rows.shape[1]], rows.float()
    left_alone = vectors.isnan()
    along = torch.where(left_alone, 0, wide * vectors).sum(1, keepdim=True)
    return torch.where(left_alone, rows, (scale * wide + vectors * (add - ablate * along)).to(rows.dtype))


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
    tensors. `width` is that of the widest point.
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
                self.recipes[start : start + len(recipes), : recipes.shape[1]] = upload(recipes, device)
                start += len(recipes)
            self.choices[point].copy_(upload(choices, device))
            self._used.append(point)


@dataclass(frozen=True)
class _Recipes:
    """The arithmetic of one `EditSpec`, on this rank's columns."""

    factors: tuple[float, float, float]
    vectors: np.ndarray
    """`[1, columns]` or `[positions, columns]`."""
    columns: np.ndarray | slice
    width: int

    def of(self, first: int, count: int) -> np.ndarray:
        """Return the recipes for `count` of the edit's positions, or the one that all of them share."""
        vectors = self.vectors if len(self.vectors) == 1 else self.vectors[first : first + count]
        recipes = np.full((len(vectors), _FACTORS + self.width), np.nan, np.float32)
        recipes[:, :_FACTORS] = self.factors
        recipes[:, _FACTORS:][:, self.columns] = vectors
        return recipes


@dataclass(frozen=True)
class _WholeRowChange:
    """A change that reads all of a row's columns, as a `SubspaceSpec` and a `ClampSpec` do."""

    apply: Callable[[torch.Tensor], torch.Tensor]
    """Maps float32 `[rows, whole width]` to their new values."""
    widest: int
    """The most values that it holds for one row."""


@dataclass(frozen=True)
class _Edit:
    """One decoded spec."""

    point: str
    slot: int
    """How many of the request's edits of this point come before it."""
    positions: np.ndarray
    change: _Recipes | _WholeRowChange


@dataclass
class _SlotEdits:
    """The edits that share one slot in one batch. They belong to different requests, so their rows differ."""

    rows: list[np.ndarray] = field(default_factory=list)
    picks: list[np.ndarray] = field(default_factory=list)
    recipes: list[np.ndarray] = field(default_factory=list)
    count: int = 0
    whole_row_changes: list[tuple[np.ndarray, _WholeRowChange]] = field(default_factory=list)
    """Each with its rows in the batch. A compiled decoder is never given one."""

    def add(self, change: _Recipes | _WholeRowChange, first: int, rows: np.ndarray) -> None:
        if isinstance(change, _WholeRowChange):
            self.whole_row_changes.append((rows, change))
            return
        recipes = change.of(first, len(rows))
        self.rows.append(rows)
        self.picks.append(self.count + np.arange(len(rows)) % len(recipes))
        self.recipes.append(recipes)
        self.count += len(recipes)

    def joined(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the batch rows to edit, each row's index into the recipes, and the recipes."""
        return np.concatenate(self.rows), np.concatenate(self.picks), np.concatenate(self.recipes)


@dataclass
class PendingEdits(RowCounter):
    """The keys of the requests that edit one point in the current batch, and why that failed, if it did."""

    keys: set[int] = field(default_factory=set)
    failure: str | None = None


@dataclass
class _PointEdits(PendingEdits):
    """The edits to make at one point in the current batch, by slot."""

    by_slot: dict[int, _SlotEdits] = field(default_factory=lambda: defaultdict(_SlotEdits))


_Pending = TypeVar("_Pending", bound=PendingEdits)


class ActiveEdits(Generic[_Pending]):
    """Keeps track of the points that the current batch edits, and checks that their hooks ran."""

    def __init__(self) -> None:
        self._active: dict[str, _Pending] = {}

    def is_active(self, point: str) -> bool:
        return point in self._active

    def is_collective(self, point: str) -> bool:
        """Whether the ranks edit this point together, so that none of them can give up alone."""
        return False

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


class Editor(ActiveEdits[_PointEdits]):
    """Holds the running requests' edits of rows, and applies them when a hook calls `change`."""

    def __init__(
        self,
        widths: dict[str, int] | None = None,
        slots: EditSlots | None = None,
        column_shards: Mapping[str, ColumnShard] | None = None,
        operations: Operations | None = None,
    ) -> None:
        """`widths` has the points that this rank can edit, each with the number of columns that it holds.

        A compiled decoder is edited through `slots`.
        """
        super().__init__()
        self._widths, self._slots, self._operations = widths or {}, slots, operations or Operations()
        self._column_shards = dict.fromkeys(self._widths, ColumnShard()) | dict(column_shards or {})
        self._edits: dict[int, dict[Space, list[_Edit]]] = {}

    def __len__(self) -> int:
        return len(self._edits)

    def open(self, capture_plan: CapturePlan) -> None:
        edits: dict[Space, list[_Edit]] = defaultdict(list)
        earlier: Counter[str] = Counter()
        for spec in capture_plan.changes:
            if (point := spec.point) in self._widths and not isinstance(spec, BlockSpec):
                positions = np.frombuffer(capture_plan.blobs[spec.rows], np.int64)
                change = self._decode(spec, capture_plan.blobs)
                edits[space_of(point)].append(_Edit(point, earlier[point], positions, change))
                earlier[point] += 1
        if edits:
            self._edits[capture_plan.key] = edits

    def close(self, key: int) -> None:
        self._edits.pop(key, None)

    def expect(self, space: Space, segments: Sequence[BatchSegment]) -> None:
        """Work out which rows of the next batch to edit."""
        expected, active = sum(segment.count for segment in segments), {}
        for segment in segments:
            for edit in self._edits.get(segment.key, {}).get(space, ()):
                first, stop = edit.positions.searchsorted(
                    [segment.position, segment.position + segment.count]
                )
                if first < stop:
                    if edit.point not in active:
                        active[edit.point] = _PointEdits(expected, per_token=space == "tokens")
                    rows = edit.positions[first:stop] + (segment.offset - segment.position)
                    active[edit.point].by_slot[edit.slot].add(edit.change, first, rows)
                    active[edit.point].keys.add(segment.key)
        if space == "tokens" and self._slots is not None:
            self._slots.fill(active)
        else:
            self._active |= active

    def is_collective(self, point: str) -> bool:
        gathers = any(one.whole_row_changes for one in self._active[point].by_slot.values())
        return gathers and self._column_shards[point].shards > 1

    def change(self, point: str, *terms: torch.Tensor) -> None:
        """Edit the sum of `terms` in place.

        An edited value goes into the last term, and zero into the other.
        """
        active = self._active[point]
        flat = [term.view(-1, term.shape[-1]) for term in terms]
        count, width = flat[0].shape

        def in_this_call(rows: np.ndarray, widest: int) -> list[np.ndarray]:
            """Return the indices of the `rows` that the terms hold, in chunks."""
            here = np.flatnonzero((rows >= active.seen) & (rows < active.seen + count))
            at_once = rows_at_once(widest)
            return [here[start : start + at_once] for start in range(0, len(here), at_once)]

        for _, one in sorted(active.by_slot.items()):
            if one.recipes:
                rows, picks, recipes = one.joined()
                for places in in_this_call(rows, width):
                    _rewrite(flat, rows[places] - active.seen, partial(_follow, recipes, picks[places]))
            for rows, change in one.whole_row_changes:
                for places in in_this_call(rows, change.widest):
                    _rewrite(flat, rows[places] - active.seen, partial(self._on_whole_rows, point, change))
        active.saw(count)

    def _decode(
        self, spec: EditSpec | SubspaceSpec | ClampSpec, blobs: Sequence[bytes]
    ) -> _Recipes | _WholeRowChange:
        width, column_shard = self._widths[spec.point], self._column_shards[spec.point]
        whole, start = width * column_shard.shards, width * column_shard.shard
        if isinstance(spec, ClampSpec):
            head = self._operations.heads[spec.head]
            widest = max(whole, len(head.weight) if head.top else 1)
            return _WholeRowChange(partial(head.clamp, latent=spec.latent, value=spec.value), widest)
        if isinstance(spec, SubspaceSpec):
            basis = np.frombuffer(blobs[spec.basis], np.float32).reshape(-1, whole)
            return _WholeRowChange(partial(_without_subspace, basis), whole)
        factors, values = (spec.scale, spec.add, spec.ablate), np.frombuffer(blobs[spec.vectors], np.float32)
        if spec.columns is None:
            return _Recipes(factors, values.reshape(-1, whole)[:, start : start + width], slice(None), width)
        columns = np.frombuffer(blobs[spec.columns], np.int64) - start
        held = (columns >= 0) & (columns < width)
        return _Recipes(factors, values.reshape(-1, len(columns))[:, held], columns[held], width)

    def _on_whole_rows(self, point: str, change: _WholeRowChange, rows: torch.Tensor) -> torch.Tensor:
        """Gather the ranks' columns if the point is split, apply the change, and keep this rank's columns."""
        column_shard = self._column_shards[point]
        whole = self._operations.join(rows.float()) if column_shard.shards > 1 else rows.float()
        return change.apply(whole).chunk(column_shard.shards, dim=1)[column_shard.shard].to(rows.dtype)


def _rewrite(terms: Terms, rows: np.ndarray, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Replace those rows of the sum of `terms` with what `change` makes of them."""
    index = upload(rows, terms[0].device)
    taken = [term[index] for term in terms]
    old = _summed(taken)
    for term, values in zip(terms, _as_terms(taken, old, change(old)), strict=True):
        term[index] = values


def _follow(recipes: np.ndarray, picks: np.ndarray, rows: torch.Tensor) -> torch.Tensor:
    """Apply to each row the recipe that it picks. A recipe that several rows share is uploaded once."""
    used, choices = np.unique(picks, return_inverse=True)
    return apply_recipes(rows, upload(recipes[used], rows.device)[upload(choices, rows.device)])


def _without_subspace(basis: np.ndarray, rows: torch.Tensor) -> torch.Tensor:
    directions = upload(basis.copy(), rows.device)  # torch takes only arrays that can be written.
    return rows - (rows @ directions.T) @ directions
