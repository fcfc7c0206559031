"""How far two runs' rows are apart."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class RowErrors:
    """Each row's distance from the reference row, over that row's length."""

    median: float
    worst: float

    def within(self, limits: "RowErrors") -> bool:
        return self.median <= limits.median and self.worst <= limits.worst


def row_errors(got: torch.Tensor, expected: torch.Tensor, least_length: float = 0) -> RowErrors:
    # Row by row: a few tokens are hundreds of times longer than the rest, and would drown them in one norm.
    lengths = expected.double().norm(dim=-1).clamp_min(least_length or torch.finfo(torch.float32).tiny)
    relative = (got.double() - expected.double()).norm(dim=-1) / lengths
    return RowErrors(relative.median().item(), relative.max().item())
