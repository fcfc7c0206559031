"""A tap's pool and operations, applied as plainly as possible with transformers' own modules."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from vlmtap.heads import Head
from vlmtap.taps import Op, Tap
from vlmtap.verify.hooks import locate


@dataclass(frozen=True)
class Chains:
    model: Any
    tokenizer: Any
    heads: Mapping[str, Head]

    def apply(self, tap: Tap, selected: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """The feature, and the columns that a top-k picked."""
        if tap.one_row and not len(selected):
            return None, None
        rows, picked = selected.float(), None
        for op in (*([Op(tap.pool)] if tap.pool else []), *[Op("l2")] * tap.l2, *tap.ops):
            if op.name == "top":
                columns = rows.argsort(dim=-1, descending=True, stable=True)[:, : int(op.args[0])]
                rows, picked = (
                    rows.gather(1, columns),
                    columns if picked is None else picked.gather(1, columns),
                )
            elif op.name == "cols":
                kept = (
                    slice(op.span.start, op.span.stop) if op.span else [self._column(one) for one in op.args]
                )
                rows, picked = rows[:, kept], None if picked is None else picked[:, kept]
            else:
                rows = self._apply(op, rows)
                picked = picked if op.name in ("l2", "softmax", "logsoftmax") else None
        picked = None if picked is None else picked.int()
        if tap.one_row:
            return rows[0], None if picked is None else picked[0]
        return (rows if tap.ops else rows.to(selected.dtype)), picked

    def logits(self, rows: torch.Tensor) -> torch.Tensor:
        """What the model makes of these rows if they come out of its final norm, scaling and cap included."""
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
        return rows.softmax(-1) if op.name == "softmax" else rows.log_softmax(-1)

    def _column(self, column: int | str) -> int:
        return self._tokens[column] if isinstance(column, str) else column

    @cached_property
    def _tokens(self) -> dict[str, int]:
        """Every token by the text that it adds after a word. Raw bytes come first, and so give way."""
        word = self.tokenizer.encode("x", add_special_tokens=False)
        pairs = [word, *([*word, token] for token in range(len(self.tokenizer)))]
        start, *texts = self.tokenizer.batch_decode(pairs, clean_up_tokenization_spaces=False)
        return {text.removeprefix(start): token for token, text in enumerate(texts)}
