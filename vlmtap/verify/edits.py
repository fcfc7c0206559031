"""Applies edits to a transformers model with forward hooks, one row at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from vlmtap.taps.edits import Edit
from vlmtap.types.catalog import BoundEdit
from vlmtap.types.request import Request
from vlmtap.verify.forward import ForwardPass
from vlmtap.verify.hooks import locate
from vlmtap.verify.selection import select


@dataclass
class RowChange:
    """One edit of one point. It counts the rows that pass, so it serves a single run of the model."""

    point: str
    edit: Edit
    vectors: dict[int, torch.Tensor]
    """The vector for each edited row, keyed by the row's index over all calls of the point's module."""
    seen: int = 0

    def apply(self, values: torch.Tensor) -> None:
        rows = values.reshape(-1, values.shape[-1]).clone()
        for row in rows:
            if (vector := self.vectors.get(self.seen)) is not None:
                row.copy_(self._changed(row.float(), vector))
            self.seen += 1
        values.copy_(rows.view_as(values))

    def _changed(self, row: torch.Tensor, vector: torch.Tensor) -> torch.Tensor:
        match self.edit.change:
            case "add":
                return row + self.edit.factor * vector
            case "ablate":
                return row - (row @ vector) / (vector @ vector) * vector
            case "set":
                return vector
        return self.edit.factor * row


def plan_changes(
    edits: Sequence[BoundEdit], request: Request, plain: ForwardPass, seed: str
) -> list[RowChange]:
    """Resolve each edit's selections to rows. `plain` is a run of the same prompt without edits."""
    changes = []
    for bound in edits:
        if bound.point.per_token:
            places = list(range(len(plain.prompt_ids) + max(request.sampling.max_new_tokens - 1, 0)))
            rows = plain.token_rows(torch.empty(len(places), 0))
        else:
            places, rows = plain.places(bound.point), plain.rows(bound.point)
        kept = [places[row] for row in select(rows, bound.edit.place.selections, seed)]
        vectors = torch.from_numpy(bound.edit.values(request.edit_settings.tensors, bound.point.width))
        by_row = dict(zip(kept, vectors.expand(len(kept), -1), strict=True))
        changes.append(RowChange(bound.point.name, bound.edit, by_row))
    return changes


@contextmanager
def changing(model: Any, changes: Sequence[RowChange]) -> Iterator[None]:
    """Install the edits' hooks for the duration of the block."""
    with ExitStack() as hooks:
        for change in reversed(changes):  # Each hook goes before the others, transformers' own among them.
            module, is_input = locate(model, change.point)

            def before(_: Any, args: Any, kwargs: Any, change: RowChange = change) -> None:
                change.apply(args[0] if args else kwargs["hidden_states"])

            def after(_: Any, args: Any, output: Any, change: RowChange = change) -> None:
                change.apply(output[0] if isinstance(output, tuple) else output)

            hooks.enter_context(
                module.register_forward_pre_hook(before, with_kwargs=True, prepend=True)
                if is_input
                else module.register_forward_hook(after, prepend=True)
            )
        yield
