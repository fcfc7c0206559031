"""Measures how far one run's rows are from a reference run's."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class RowErrors:
    """The median and the largest of the rows' relative errors, `|got - expected| / |expected|`."""

    median: float
    worst: float

    def within(self, limits: "RowErrors") -> bool:
        return self.median <= limits.median and self.worst <= limits.worst


def row_errors(got: torch.Tensor, expected: torch.Tensor, least_length: float = 0) -> RowErrors:
    """Compare two `[..., width]` tensors. `least_length` is a lower bound on the norm that is divided by."""
    # Compare row by row. A few tokens have norms hundreds of times the others', and would hide their errors.
    lengths = expected.double().norm(dim=-1).clamp_min(least_length or torch.finfo(torch.float32).tiny)
    relative = (got.double() - expected.double()).norm(dim=-1) / lengths
    return RowErrors(relative.median().item(), relative.max().item())
