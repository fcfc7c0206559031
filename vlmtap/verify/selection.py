"""The reference's selections, written as simply as possible over all of a point's rows."""

import hashlib
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import torch

from vlmtap.taps.parser import Indices, Sample, Selection, Slice


@dataclass(frozen=True)
class PointRows:
    values: torch.Tensor
    """`[rows, width]`: every row of one point, in order of position."""
    groups: Mapping[str, Container[int]]
    """The positions of each named selection, `match` and `box`, by its text.

    `absent` holds those at which the point has no row.
    """


def select(rows: PointRows, selections: Sequence[Selection], sample_seed: str) -> list[int]:
    kept = [row for row in range(len(rows.values)) if row not in rows.groups.get("absent", ())]
    for selection in selections:
        if isinstance(selection, Slice):
            kept = kept[selection.start : selection.stop]
        elif isinstance(selection, Sample):
            stream = hashlib.shake_256(sample_seed.encode()).digest(8 * len(kept))
            keys = [int.from_bytes(stream[at : at + 8], "little") for at in range(0, len(stream), 8)]
            kept = sorted(row for _, row in sorted(zip(keys, kept, strict=True))[: selection.count])
        elif isinstance(selection, Indices):
            kept = [row for at, row in enumerate(kept) if {at, at - len(kept)} & set(selection.values)]
        elif selection == "last":
            kept = [row for row in kept if row in rows.groups["prompt"]][-1:]
        elif selection == "last_step":
            kept = kept[-1:]
        elif selection == "before":
            kept = [row - 1 for row in kept if row > 0 and row - 1 not in rows.groups.get("absent", ())]
        elif selection != "all":
            kept = [row for row in kept if row in rows.groups[str(selection)]]
    return kept
