"""Applies edits to a transformers model with forward hooks, one row at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from vlmtap.taps.edits import Edit, Tensors
from vlmtap.taps.heads import Head
from vlmtap.types.catalog import BoundEdit
from vlmtap.types.request import Request
from vlmtap.verify.attention import KeyBlock, blocking, eager_attention
from vlmtap.verify.forward import ForwardPass
from vlmtap.verify.hooks import attention_module, locate
from vlmtap.verify.selection import select

_OnRow = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class RowChange:
    """One edit of one point. It counts the rows that pass, so it serves a single run of the model."""

    point: str
    columns: list[int]
    by_row: dict[int, _OnRow]
    """What becomes of those columns, keyed by the row's index over all calls of the point's module."""
    seen: int = 0

    def apply(self, values: torch.Tensor) -> None:
        rows, columns = values.reshape(-1, values.shape[-1]).clone(), torch.tensor(self.columns)
        for row in rows:
            if (change := self.by_row.get(self.seen)) is not None:
                row[columns] = change(row[columns].float()).to(row.dtype)
            self.seen += 1
        values.copy_(rows.view_as(values))


Change = RowChange | KeyBlock


def plan_changes(
    edits: Sequence[BoundEdit], request: Request, plain: ForwardPass, seed: str, heads: Mapping[str, Head]
) -> list[Change]:
    """Resolve each edit's selections to rows. `plain` is a run of the same prompt without edits."""
    changes: list[Change] = []
    for bound in edits:
        place, columns = bound.edit.place, _columns(bound)
        if bound.point.per_token:
            places = list(range(len(plain.prompt_ids) + max(request.sampling.max_new_tokens - 1, 0)))
            rows = plain.token_rows(torch.empty(len(places), 0))
        else:
            places, rows = plain.places(bound.point), plain.rows(bound.point)
        kept = [places[row] for row in select(rows, place.selections, seed)]
        if bound.edit.change == "block":
            changes.append(KeyBlock(bound.point.name, select(rows, place.queries, seed), kept, columns))
        elif kept:
            on_rows = _on_rows(bound, len(kept), request.edit_settings.tensors, heads)
            changes.append(RowChange(bound.point.name, columns, dict(zip(kept, on_rows, strict=True))))
    return changes


def _columns(bound: BoundEdit) -> list[int]:
    """Work out the edit's columns from its text, and not from what the catalog has resolved."""
    columns = torch.arange(bound.point.width)
    for op in bound.edit.columns:
        groups = columns.view(-1, (bound.point.head_size or 1) if op.name == "heads" else 1)
        columns = groups[slice(op.span.start, op.span.stop) if op.span else torch.tensor(op.args)].flatten()
    return columns.tolist()


def _on_rows(bound: BoundEdit, count: int, tensors: Tensors, heads: Mapping[str, Head]) -> list[_OnRow]:
    """Return what the edit does to each of its `count` rows."""
    edit, vectors = bound.edit, torch.from_numpy(bound.values(tensors))
    if edit.head is not None:
        return [partial(clamped_row, heads[edit.head], edit.latent or 0, edit.factor)] * count
    if edit.change == "ablate":
        directions = torch.nn.functional.normalize(vectors.double(), dim=1, eps=1e-300)
        inverse = torch.linalg.pinv(directions, rtol=1e-5)
        return [lambda row: row - row.double() @ inverse @ directions] * count
    return [partial(_elementwise, edit, vector) for vector in vectors.expand(count, -1)]


def clamped_row(head: Head, latent: int, value: float, row: torch.Tensor) -> torch.Tensor:
    """Decode the row's latents with one of them replaced, and add back the autoencoder's error.

    The engine's `Head.clamp` never decodes. The decoder's bias and the row's mean cancel here.
    """
    assert head.decoder is not None, "this head has no decoder"
    decoder, latents = head.decoder, head(row[None])[0]
    scales = {"layer_norm": row.std(), "constant_norm_rescale": row.square().mean().sqrt() or 1}

    def decode(values: torch.Tensor) -> torch.Tensor:
        (fired,) = values.nonzero(as_tuple=True)
        return values[fired].double() @ decoder[fired].double() * scales.get(head.scaling, 1)

    error = row - decode(latents)
    return (decode(latents.index_fill(0, torch.tensor(latent), value)) + error).float()


def _elementwise(edit: Edit, vector: torch.Tensor, row: torch.Tensor) -> torch.Tensor:
    if edit.change == "add":
        return row + edit.factor * vector
    return vector if edit.change == "set" else edit.factor * row


@contextmanager
def changing(model: Any, changes: Sequence[Change]) -> Iterator[None]:
    """Install the edits' hooks for the duration of the block."""
    blocks = [change for change in changes if isinstance(change, KeyBlock)]
    with ExitStack() as hooks:
        if blocks:
            hooks.enter_context(eager_attention(model.get_decoder()))
        for point in {block.point for block in blocks}:
            own = [block for block in blocks if block.point == point]
            hooks.enter_context(blocking(attention_module(model, point), own))
        # Each hook goes before the others, transformers' own among them.
        for change in [change for change in reversed(changes) if isinstance(change, RowChange)]:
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
