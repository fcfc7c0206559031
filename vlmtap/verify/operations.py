"""Applies a tap's operations in the simplest way, with transformers' own modules."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from vlmtap.taps.heads import Head
from vlmtap.taps.parser import Op
from vlmtap.types.catalog import BoundTap, Point
from vlmtap.verify.hooks import locate

_KEEP_COLUMNS = ("l2", "softmax", "logsoftmax")


@dataclass(frozen=True)
class TopColumns:
    """The input of a top-k, and the column indices that it chose."""

    among: torch.Tensor
    """`[rows, width]`: the values that the top-k chose from."""
    columns: torch.Tensor

    def values_at(self, columns: torch.Tensor) -> torch.Tensor:
        """Look up `columns` in `among`. An index that is out of range gives NaN."""
        inside = columns.long().clamp(0, self.among.shape[-1] - 1)
        return self.among.gather(-1, inside).masked_fill(inside != columns, torch.nan)


@dataclass(frozen=True)
class ReferenceOps:
    model: Any
    tokenizer: Any
    heads: Mapping[str, Head]

    def apply(self, bound: BoundTap, selected: torch.Tensor) -> tuple[torch.Tensor | None, TopColumns | None]:
        """Apply a tap's operations, short of merging and rounding, to `[rows, width]`.

        Return the feature, and its top-k's choice if any.
        """
        tap = bound.tap.without_storage_ops
        if tap.one_row and not len(selected):
            return None, None
        rows, picked = selected.float(), None
        for op in tap.ops:
            if op.name == "top":
                columns = rows.argsort(dim=-1, descending=True, stable=True)[:, : int(op.args[0])]
                picked = picked or TopColumns(rows, torch.arange(rows.shape[1]).expand_as(rows))
                rows, picked = (
                    rows.gather(1, columns),
                    TopColumns(picked.among, picked.columns.gather(1, columns)),
                )
            elif op.name == "heads":
                heads = rows.unflatten(1, (-1, self._head_size(bound.point)))
                rows = heads[:, slice(op.span.start, op.span.stop) if op.span else list(op.args)].flatten(1)
            elif op.name == "cols":
                kept = (
                    slice(op.span.start, op.span.stop) if op.span else [self._column(one) for one in op.args]
                )
                rows, picked = rows[:, kept], picked and TopColumns(picked.among, picked.columns[:, kept])
            else:
                rows = self._apply(op, rows)
                picked = picked if op.name in _KEEP_COLUMNS else None
        if tap.one_row:
            return rows[0], picked and TopColumns(picked.among[0], picked.columns[0])
        return (rows if tap.ops and not bound.normalises else rows.to(selected.dtype)), picked

    def logits(self, rows: torch.Tensor) -> torch.Tensor:
        """Compute logits by substituting `rows` for the final norm's output, so any scaling and cap apply."""
        hidden = rows.to(self.model.dtype)[None]
        with locate(self.model, "final")[0].register_forward_hook(lambda *_: hidden):
            return self.model(input_ids=torch.zeros(1, 1, dtype=torch.long)).logits[0].float()

    def _apply(self, op: Op, rows: torch.Tensor) -> torch.Tensor:
        match op.name:
            case "mean" | "sum":
                return getattr(rows, op.name)(0, keepdim=True)
            case "max":
                return rows.amax(0, keepdim=True)
            case "l2":
                return torch.nn.functional.normalize(rows, dim=-1)
            case "norm":
                return copy.deepcopy(locate(self.model, "final")[0]).float()(rows)
            case "logits":
                return self.logits(rows)
            case "head":
                return self.heads[str(op.args[0])](rows)
            case "softmax":
                return rows.softmax(-1)
            case "logsoftmax":
                return rows.log_softmax(-1)
        raise NotImplementedError(f"the reference has no {op}")

    def _head_size(self, point: Point) -> int:
        if point.is_attention:
            return 1
        block: Any = locate(self.model, point.name.rpartition(".")[0])[0]
        return block.self_attn.head_dim

    def _column(self, column: int | str) -> int:
        return self._tokens[column] if isinstance(column, str) else column

    @cached_property
    def _tokens(self) -> dict[str, int]:
        """Map the text that each token adds after a word to its id.

        Byte tokens have lower ids, so an ordinary token with the same text replaces them.
        """
        word = self.tokenizer.encode("x", add_special_tokens=False)
        pairs = [word, *([*word, token] for token in range(len(self.tokenizer)))]
        start, *texts = self.tokenizer.batch_decode(pairs, clean_up_tokenization_spaces=False)
        return {text.removeprefix(start): token for token, text in enumerate(texts)}
