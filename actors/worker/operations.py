"""Applies a tap's operations to float32 `[rows, width]`. Their shape rules are in vlmtap/taps/shapes.py."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
import torch

from vlmtap.actors.worker.device import rows_at_once, total_memory, upload
from vlmtap.taps.heads import Head
from vlmtap.taps.parser import Op, is_whole_logits, split_at_pool

_HEAD_COPY_FRACTION = 1 / 16

Join = Callable[[torch.Tensor], torch.Tensor]
"""An all-gather along the columns: maps `[rows, width]` to `[rows, ranks * width]` on every rank."""


@dataclass(frozen=True)
class OutputHead:
    """This rank's shard of the model's output head, which starts at token id `first_token`."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    first_token: int
    vocabulary: int
    scale: float
    soft_cap: float | None
    join: Join

    def logits(self, rows: torch.Tensor) -> torch.Tensor:
        """Map `[rows, width]` to `[rows, vocabulary]`. Every tensor-parallel rank must call this."""
        own = rows.new_empty(len(rows), len(self.weight))
        at_once = rows_at_once(rows.shape[1])  # A float32 copy of the whole head could take gigabytes.
        for start in range(0, len(self.weight), at_once):
            own[:, start : start + at_once] = self._project(rows, slice(start, start + at_once))
        return self._scaled(self.join(own)[:, : self.vocabulary])

    def columns(self, rows: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """Compute the logits of only these tokens, `[rows, len(tokens)]`. Every rank must call this too."""
        places = tokens - self.first_token
        held = places.clamp(0, len(self.weight) - 1)
        own = torch.cat(
            [self._project(rows, some) for some in held.split(rows_at_once(rows.shape[1]))], dim=1
        )
        joined = self.join(own.masked_fill_(held != places, 0))
        return self._scaled(joined.unflatten(1, (-1, len(tokens))).sum(1))

    def _project(self, rows: torch.Tensor, places: slice | torch.Tensor) -> torch.Tensor:
        bias = None if self.bias is None else self.bias[places].float()
        return torch.nn.functional.linear(rows, self.weight[places].float(), bias)

    def _scaled(self, logits: torch.Tensor) -> torch.Tensor:
        if self.soft_cap:
            logits.div_(self.soft_cap).tanh_().mul_(self.soft_cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


@dataclass(frozen=True)
class Operations:
    """Applies operations with this rank's weights. `Operations()` can apply those that need none."""

    heads: dict[str, Head] = field(default_factory=dict)
    """The user's heads. `add_head` adds to them while the engine runs."""
    norm: Callable[[torch.Tensor], torch.Tensor] | None = None
    output: OutputHead | None = None
    join: Join = torch.Tensor.contiguous

    def with_float32_head(self) -> "Operations":
        """Convert the output head to float32 once, if the copy takes a small part of the device's memory.

        Otherwise it is converted piecewise each time that it is used.
        """
        if self.output is None:
            return self
        weight = self.output.weight
        if weight.numel() * torch.float32.itemsize > _HEAD_COPY_FRACTION * total_memory(weight.device):
            return self
        return replace(self, output=replace(self.output, weight=weight.float()))

    def widest(self, ops: Sequence[Op], width: int) -> int:
        """The largest width that rows reach while `ops` are applied, which sets the size of a chunk."""
        for index, op in enumerate(ops):
            if op.name == "head":
                width = max(width, len(self.heads[str(op.args[0])].weight))
            elif op.name == "cols":
                width = max(width, len(_listed(op)))
            elif is_whole_logits(ops, index):
                width = max(width, self._output.vocabulary)
        return width

    def apply(self, ops: Sequence[Op], rows: torch.Tensor, indexed: bool = False) -> torch.Tensor:
        """Apply operations other than pools.

        With `indexed`, a top-k's indices follow its values as columns.
        """
        indices, pending = None, list(ops)
        rows = rows.float() if ops else rows
        while pending:
            match op := pending.pop(0):
                case Op("logits") if not is_whole_logits([op, *pending], 0):
                    rows, indices = self._output.columns(rows, _columns(pending.pop(0), rows.device)), None
                case Op("top", (int() as count,)):
                    rows, picked = rows.topk(count)
                    indices = picked if indices is None else indices.gather(1, picked)
                case Op("cols"):
                    columns = _columns(op, rows.device)
                    rows, indices = rows[:, columns], None if indices is None else indices[:, columns]
                case Op(name) if name in _BY_COLUMN:
                    rows = _BY_COLUMN[name](rows)
                case _:
                    rows, indices = self._module(op)(rows), None
        if indexed and indices is not None:
            return torch.cat([rows, indices.int().view(torch.float32)], dim=1)
        return rows

    def score(self, rows: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """Return `[rows, 1]`: the log-probability that each row gives to its entry in `tokens`."""
        return self._output.logits(rows.float()).log_softmax(-1).gather(1, tokens[:, None])

    def run(self, ops: Sequence[Op], rows: torch.Tensor, indexed: bool, device: torch.device) -> torch.Tensor:
        """Apply a whole chain, pool included, to one request's rows, moving them to `device` in chunks."""
        before, pool, after = split_at_pool(ops)
        slices = (some.to(device) for some in rows.split(rows_at_once(self.widest(before, rows.shape[1]))))
        if pool is None:
            return torch.cat([self.apply(before, some, indexed).cpu() for some in slices])
        reduce = torch.amax if pool == "max" else torch.sum
        partial = torch.stack([reduce(self.apply(before, some).float(), 0) for some in slices])
        pooled = reduce(partial, 0, keepdim=True) / (len(rows) if pool == "mean" else 1)
        return self.apply(after, pooled, indexed).cpu()

    @property
    def _output(self) -> OutputHead:
        assert self.output is not None, "this rank has no output head"
        return self.output

    def _module(self, op: Op) -> Callable[[torch.Tensor], torch.Tensor]:
        if op.name == "head":
            return self.heads[str(op.args[0])]
        if op.name == "logits":
            return self._output.logits
        assert op.name == "norm" and self.norm is not None, f"this rank cannot apply {op}"
        return self.norm


def projection_length(ops: Sequence[Op]) -> int:
    """The number of operations up to and including the last `+head` or full `+logits` before any pool.

    This prefix, the *projection*, is the costly part of a chain. Chains with the same one compute it once.
    """
    before = split_at_pool(ops)[0]
    ends = (
        index + 1 for index, op in enumerate(before) if op.name == "head" or is_whole_logits(before, index)
    )
    return max(ends, default=0)


def _unit_rows(rows: torch.Tensor) -> torch.Tensor:
    # The squares of large values overflow, and the row would come out as zeros.
    largest = rows.abs().amax(-1, keepdim=True).clamp_(min=1)
    return torch.nn.functional.normalize(rows / largest, dim=-1)


_BY_COLUMN: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "l2": _unit_rows,
    "softmax": lambda rows: rows.softmax(-1),
    "logsoftmax": lambda rows: rows.log_softmax(-1),
}
"""These leave each result in its input's column, though they may read the whole row to compute it."""


def _listed(op: Op) -> Sequence[int | str]:
    return range(op.span.start or 0, op.span.stop or 0) if op.span else op.args


@lru_cache(16)
def _columns(op: Op, device: torch.device) -> torch.Tensor:
    return upload(np.array(_listed(op), np.int64), device)
