"""Shuffles the token rows of a sequence of records into batches.

The buffer is filled with records, and then drawn from in a random order until less than a batch is left.
Unlike a buffer that is refilled after each batch, it always holds consecutive rows of the corpus, so a few
numbers describe it, and a resumed stream runs only those rows again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch

from vlmtap.store.format.packing import CARRIERS
from vlmtap.store.format.token_row_group import Rows
from vlmtap.store.read.shuffle.buffer import take_rows
from vlmtap.store.read.shuffle.dataset import TokenBatch, as_batch
from vlmtap.streaming.partition import paced_size
from vlmtap.streaming.state import Progress
from vlmtap.types.record import Column, Failure, Record

_PRIOR_ROWS = 64
"""The weight of the first estimate of a row's tokens, against the rows that have run since."""
_CHANGED = "after resuming, it gave {} tokens in place of {}"


def token_rows(record: Record, column: Column) -> Rows:
    """Return a record's values of one tap in the form in which a store's column is scanned."""
    name, values = column.name, record.features[column.name]
    if values is None:
        values = torch.empty(0, column.width, dtype=getattr(torch, column.dtype))
    features = values.reshape(-1, column.width).contiguous().view(torch.uint8).numpy()
    rows = {"features": features.view(CARRIERS[column.dtype]), "ids": np.empty(len(features), object)}
    rows["ids"].fill(record.id)
    if not column.one_row:
        rows["positions"] = record.positions[name].numpy()
        rows["is_image"] = record.patches[name][:, 0].numpy() >= 0
    if column.has_indices:
        indices = record.indices.get(name, torch.empty(0, dtype=torch.int32))
        rows["indices"] = indices.numpy().reshape(-1, column.width)
    return rows


@dataclass(frozen=True)
class TokenShuffler:
    column: Column
    sample: Record
    """Any record of the stream, which shows the types of a batch's arrays."""
    batch_size: int
    capacity: int
    """The number of tokens at which the buffer is full."""
    tokens_per_row: float

    def batches(
        self,
        results: Iterator[Record | Failure],
        rows: int,
        seed: list[int],
        progress: Progress,
        count_failure: Callable[[Failure], None],
    ) -> Iterator[TokenBatch]:
        """Yield the batches of a worker's `rows` rows. `results` starts at the row `progress.row`.

        Whenever a batch is yielded, `progress` describes the place just after it.
        """
        buffer = _Buffer(token_rows(self.sample, self.column), self.capacity)
        counts: list[int] = []
        while not progress.is_finished:
            while progress.row + len(counts) < rows and self._needs_more(len(buffer), progress):
                saved = progress.counts[len(counts)] if len(counts) < len(progress.counts) else None
                skip = 0 if counts else progress.offset
                counts.append(self._add(buffer, next(results), saved, skip, count_failure))
            progress.counts = tuple(counts)
            sizes = self._sizes(len(buffer), rows, progress)
            used = sum(sizes)
            order = np.random.default_rng([*seed, progress.row, progress.offset]).permutation(used)
            edges = list(pairwise(accumulate(sizes, initial=0)))
            for start, stop in edges[progress.batches :]:
                batch = as_batch(buffer.take(order[start:stop]), self.column)
                progress.batches += 1
                if progress.batches == len(sizes):
                    buffer.drop_first(used)
                    _advance(progress, used, rows)
                    counts = list(progress.counts)
                yield batch
            if not sizes:
                _advance(progress, 0, rows)

    def _needs_more(self, held: int, progress: Progress) -> bool:
        # The last step delivers all that is left.
        return held < self.capacity + self._reserve(progress) or progress.steps_left == 1

    def _reserve(self, progress: Progress) -> int:
        """The tokens that are kept back, so that no batch is empty even if all the other rows fail."""
        return min(progress.steps_left or 0, self.batch_size)

    def _add(
        self,
        buffer: "_Buffer",
        result: Record | Failure,
        saved: int | None,
        skip: int,
        count_failure: Callable[[Failure], None],
    ) -> int:
        """Add a result to the buffer without its first `skip` tokens, and return its number of tokens.

        `saved` is that number in the state that is being resumed. The row takes the same places as it did
        then, whatever it gives now, because the places of all other tokens depend on them.
        """
        if saved == 0:
            return 0
        tokens = token_rows(result, self.column) if isinstance(result, Record) else None
        count = 0 if tokens is None else len(tokens["ids"])
        if tokens is not None and saved in (None, count):
            buffer.append({name: values[skip:] for name, values in tokens.items()})
            return count
        changed = Failure(result.id, "capture", _CHANGED.format(count, saved))
        count_failure(result if isinstance(result, Failure) else changed)
        if saved is not None:
            buffer.append_gap(saved - skip)
        return saved or 0

    def _sizes(self, held: int, rows: int, progress: Progress) -> list[int]:
        """Choose the sizes of the batches to draw from the `held` tokens."""
        read, steps = progress.row + len(progress.counts), progress.steps_left
        is_last = read == rows
        if steps is None:
            full, rest = divmod(held, self.batch_size)
            return [self.batch_size] * full + [rest] * (is_last and rest > 0)
        seen = progress.tokens_before + sum(progress.counts)
        tokens_per_row = (seen + _PRIOR_ROWS * self.tokens_per_row) / (read + _PRIOR_ROWS)
        expected = held + round((rows - read) * tokens_per_row)
        room = held if is_last else held - self._reserve(progress)
        sizes: list[int] = []
        for left in range(steps, 0 if is_last else 1, -1):
            size = paced_size(expected, left, self.batch_size)
            if size > room and sizes:
                break
            sizes.append(min(size, room))
            expected, room = expected - sizes[-1], room - sizes[-1]
        return sizes


def _advance(progress: Progress, used: int, rows: int) -> None:
    """Move past the buffer's first `used` tokens, which have all been delivered."""
    passed, offset = 0, progress.offset + used
    while passed < len(progress.counts) and progress.counts[passed] <= offset:
        offset -= progress.counts[passed]
        passed += 1
    progress.tokens_before += sum(progress.counts[:passed])
    progress.row, progress.offset, progress.counts = progress.row + passed, offset, progress.counts[passed:]
    if progress.steps_left is not None:
        progress.steps_left -= progress.batches
    progress.batches, progress.is_finished = 0, progress.row == rows


class _Buffer:
    """Token rows in the order of their arrival. Its memory is allocated once, and used again."""

    def __init__(self, like: Rows, capacity: int) -> None:
        self._length = 0
        self._held, self._is_gap = like, np.empty(0, bool)
        self._allocate(capacity)

    def __len__(self) -> int:
        return self._length

    def append(self, rows: Rows) -> None:
        span = self._extend(len(rows["ids"]), is_gap=False)
        for name, values in rows.items():
            self._held[name][span] = values

    def append_gap(self, count: int) -> None:
        """Take up `count` places that hold no token."""
        self._extend(count, is_gap=True)

    def take(self, places: np.ndarray) -> Rows:
        return take_rows(self._held, places[~self._is_gap[places]])

    def drop_first(self, count: int) -> None:
        for values in (*self._held.values(), self._is_gap):
            values[: self._length - count] = values[count : self._length]
        self._length -= count

    def _extend(self, count: int, is_gap: bool) -> slice:
        span = slice(self._length, self._length + count)
        if span.stop > len(self._is_gap):
            self._allocate(span.stop)
        self._is_gap[span], self._length = is_gap, span.stop
        return span

    def _allocate(self, rows: int) -> None:
        def enlarged(values: np.ndarray) -> np.ndarray:
            # The last record overshoots the capacity. Pages that are never written cost no memory.
            larger = np.empty((rows * 3 // 2, *values.shape[1:]), values.dtype)
            larger[: self._length] = values[: self._length]
            return larger

        self._held = {name: enlarged(values) for name, values in self._held.items()}
        self._is_gap = enlarged(self._is_gap)
