"""Divides an epoch among ranks and DataLoader workers, so that every rank takes as many steps.

A row's number of tokens is unknown until it has run. So the number of steps is fixed beforehand from a
sample, and each rank sizes its batches to fill exactly that many. Ranks do not communicate during an epoch.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

_MOST_SHORT_BATCHES = 4
"""Batches stay full while the shortfall, which the last batches share, is at most this many batches."""


@dataclass(frozen=True)
class Share:
    """What one DataLoader worker of one rank does in an epoch."""

    rows: range
    """Its places in the epoch's order."""
    steps: int | None
    """How many items it yields, or None if there is no other rank to keep up with."""


@dataclass(frozen=True)
class Partition:
    total_rows: int
    rank: int
    world_size: int

    @property
    def most_rows(self) -> int:
        """The largest number of rows that a rank has."""
        return -(-self.total_rows // self.world_size)

    def batches(self, tokens_per_row: float, batch_size: int) -> int:
        return max(math.ceil(self.most_rows * tokens_per_row / batch_size), 1)

    def share(self, worker: int, workers: int, steps: int | None) -> Share:
        """Return a worker's share of the rank's rows, and of the rank's `steps`.

        A worker has the same number of steps on every rank, so a DataLoader may batch its items.
        """
        start, stop = (self.total_rows * n // self.world_size for n in (self.rank, self.rank + 1))
        # Workers get whole units, each of which has at least one step and one row on every rank.
        fewest_rows = self.total_rows // self.world_size
        units = min(steps or fewest_rows, fewest_rows)
        first, end = (units * n // workers for n in (worker, worker + 1))
        rows = range(*(start + (stop - start) * unit // units for unit in (first, end)))
        return Share(rows, None if steps is None else steps * end // units - steps * first // units)


def estimate_tokens_per_row(sample: Sequence[int]) -> float:
    """The sample's mean plus two standard errors, so that batches are too small rather than too large."""
    error = statistics.stdev(sample) / math.sqrt(len(sample)) if len(sample) > 1 else 0
    return statistics.fmean(sample) + 2 * error


def paced_size(tokens: int, steps: int, batch_size: int) -> int:
    """The size of the next batch, if `tokens` are expected to be left for `steps` batches."""
    shortfall = steps * batch_size - tokens
    if 0 <= shortfall <= min(_MOST_SHORT_BATCHES, (steps - 1) / 2) * batch_size:
        return batch_size
    return -(-tokens // steps)
