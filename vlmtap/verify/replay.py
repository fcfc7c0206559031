"""The reference's result, and the rows that it takes from the engine's record to check an operation."""

from dataclasses import dataclass, field, replace

import torch

from vlmtap.taps.parser import Tap, parse_tap
from vlmtap.types.record import Column, Record


@dataclass(repr=False)
class Replay(Record):
    """A record that transformers computed."""

    ranked: dict[str, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)
    """For each top-k tap, the reference's values at the engine's indices, and at its own indices."""


def head_input(tap: Tap) -> str | None:
    """For a tap with a `+head`, return the same tap without operations. Otherwise return None.

    An autoencoder's latent jumps at its threshold, so the least rounding in its input can change it by its
    whole size. The input rows and the operations are therefore checked separately.
    """
    return replace(tap, ops=(), has_pool_field=False).unnamed if tap.heads else None


def storage_input(column: Column) -> str | None:
    """For a tap that is merged or rounded, return the same tap before that. Otherwise return None.

    The least difference in a value can change its sign, its code or its cluster, so this too is checked
    separately.
    """
    tap = parse_tap(column.tap)
    return tap.without_storage_ops.unnamed if tap.storage_ops else None


def engine_rows(engine: Record, wanted: str | None, own: torch.Tensor) -> torch.Tensor:
    """Return the engine's rows for the tap `wanted`, or `own` if it has none of that shape."""
    for name, column in engine.columns.items():
        rows = engine.features.get(name)
        if column.tap == wanted and rows is not None and rows.numel() == own.numel():
            return rows.reshape(own.shape)
    return own
