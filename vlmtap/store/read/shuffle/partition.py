"""Divides an epoch's sequence of rows among ranks and DataLoader workers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True)
class RankPartition:
    """One rank's contiguous part of the rows. All ranks get as many batches, so that none waits."""

    total_rows: int
    batch_size: int
    rank: int
    world_size: int

    @property
    def batches(self) -> int:
        return -(-self.total_rows // (self.world_size * self.batch_size))

    def of_worker(self, worker: int, workers: int) -> tuple[range, Iterator[int]]:
        """Return a DataLoader worker's range of rows, and the sizes of its batches."""
        first, end = (self.batches * n // workers for n in (worker, worker + 1))
        sizes = (stop - start for start, stop in pairwise(map(self._edge, range(first, end + 1))))
        return range(self._edge(first), self._edge(end)), sizes

    def _edge(self, batch: int) -> int:
        start, stop = (self.total_rows * n // self.world_size for n in (self.rank, self.rank + 1))
        if batch == self.batches:
            return stop
        # A rank that is one row short of its neighbour keeps a row back for its last batch.
        return min(start + batch * self.batch_size, stop - 1)


def overlaps(lengths: Iterable[int], wanted: range) -> Iterator[tuple[int, slice]]:
    """For consecutive pieces of these lengths, yield the index and slice of each that `wanted` overlaps."""
    start = 0
    for index, length in enumerate(lengths):
        first, end = max(wanted.start - start, 0), min(wanted.stop - start, length)
        if first < end:
            yield index, slice(first, end)
        start += length
