"""What transformers answers, and what it takes over from the engine's record to answer it."""

from dataclasses import dataclass, field, replace

import torch

from vlmtap.taps.parser import Tap
from vlmtap.types.record import Record


@dataclass(repr=False)
class Replay(Record):
    ranked: dict[str, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)
    """For a top-k tap, the values that it chose from: in the engine's columns, and in its own."""


def head_input(tap: Tap) -> str | None:
    """For a tap with a head, the tap of the rows that its chain starts from.

    An autoencoder's latent jumps at its threshold, so the least rounding in those rows can change it by
    its whole size. The rows and the chain are therefore judged apart.
    """
    return replace(tap, ops=(), has_pool_field=False).unnamed if tap.heads else None


def engine_rows(engine: Record, tap: Tap, own: torch.Tensor) -> torch.Tensor:
    """The engine's own `head_input`, if it has one of the right shape."""
    wanted = head_input(tap)
    for name, column in engine.columns.items():
        rows = engine.features.get(name)
        if column.tap == wanted and rows is not None and rows.numel() == own.numel():
            return rows.reshape(own.shape)
    return own
