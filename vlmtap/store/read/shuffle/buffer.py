"""A shuffle buffer. Each batch is drawn from it at random, and new rows fill the freed slots."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from vlmtap.store.format.token_row_group import Rows

_STEP_BYTES = 256 << 10


def shuffled_batches(
    pieces: Iterator[Rows], total: int, sizes: Iterator[int], capacity: int, rng: np.random.Generator
) -> Iterator[Rows]:
    """Shuffle the `total` rows of `pieces` into batches, with a buffer of `capacity` rows.

    `sizes` gives the batch sizes, which add up to `total` and are each at most `capacity`.
    """
    if not total:
        return
    capacity = min(capacity, total)
    buffer = _Buffer(pieces, capacity)
    unread, drawn, emptied = total - capacity, capacity, slice(0)
    while unread:
        # Slicing one permutation takes a third of the time of a new sample for each batch.
        if drawn + (size := next(sizes)) > capacity:
            buffer.reorder(rng.permutation(capacity))
            drawn = 0
        refills = min(unread, size)
        yield buffer.draw(drawn, size, refills)
        unread, drawn, emptied = unread - refills, drawn + size, slice(drawn + refills, drawn + size)
    buffer.reorder(rng.permutation(np.delete(np.arange(capacity), buffer.slots[emptied])))
    drawn = 0
    for size in sizes:
        yield buffer.draw(drawn, size, refills=0)
        drawn += size


def take_rows(rows: Rows, places: np.ndarray) -> Rows:
    """Return a copy of the rows at `places`."""
    taken = _empty_like(rows, len(places))
    for name, values in rows.items():
        _gather(values, places, taken[name])
    return taken


class _Buffer:
    """Rows in the order in which they will be drawn.

    Labels are stored in that order, because fetching them at random misses the CPU's cache for each.
    Vectors are too large to move, so they stay in place, and `slots` has the place of each.
    """

    def __init__(self, pieces: Iterator[Rows], capacity: int) -> None:
        self._pieces = pieces
        self._piece, self._used = next(pieces), 0
        self._held, self.slots = _empty_like(self._piece, capacity), np.arange(capacity)
        for span, piece, own in self._read(capacity):
            for name, array in piece.items():
                self._held[name][span] = array[own]

    def reorder(self, slots: np.ndarray) -> None:
        """Keep the rows in `slots`, in that order."""
        numbers = np.empty(len(self.slots), np.min_scalar_type(len(self.slots)))
        numbers[self.slots] = np.arange(len(numbers), dtype=numbers.dtype)
        self.slots = slots
        order = numbers[slots]
        for name, held in self._held.items():
            if held.ndim == 1:
                self._held[name] = held[order]

    def draw(self, start: int, size: int, refills: int) -> Rows:
        """Return `size` rows from number `start` on, and replace the first `refills` of them by new rows."""
        slots, batch = self.slots[start : start + size], Rows()
        for name, held in self._held.items():
            if held.ndim == 1:
                batch[name] = held[start : start + size].copy()
            else:
                batch[name] = _empty(size, held)
                _gather(held, slots[refills:], batch[name][refills:])
        for span, piece, own in self._read(refills):
            for name, held in self._held.items():
                if held.ndim == 1:
                    held[start:][span] = piece[name][own]
                else:
                    _exchange(held, slots[span], piece[name][own], batch[name][span])
        return batch

    def _read(self, count: int) -> Iterator[tuple[slice, Rows, slice]]:
        """Yield the next `count` rows as triples: a slice of `range(count)`, a piece, and its slice."""
        done = 0
        while done < count:
            if self._used == len(self._piece["ids"]):
                self._piece, self._used = next(self._pieces), 0
            size = min(count - done, len(self._piece["ids"]) - self._used)
            yield slice(done, done + size), self._piece, slice(self._used, self._used + size)
            done, self._used = done + size, self._used + size


def _exchange(held: np.ndarray, places: np.ndarray, new: np.ndarray, out: np.ndarray) -> None:
    """Copies the rows at `places` to `out`, and puts `new` in their place."""
    # With each row as one opaque item, NumPy copies it in one call and builds no iterator.
    row = np.dtype((np.void, held.strides[0]))
    held, new, out = (array.view(row)[:, 0] for array in (held, new, out))
    # In small steps, so that a place is still in the CPU's cache when it is refilled.
    step = max(_STEP_BYTES // row.itemsize, 1)
    for start in range(0, len(places), step):
        own = places[start : start + step]
        _gather(held, own, out[start : start + step])
        held.put(own, new[start : start + step], mode="clip")


def _gather(held: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    # In its default mode, `take` goes through a temporary copy.
    held.take(places, axis=0, out=out, mode="clip")


def _empty_like(rows: Rows, count: int) -> Rows:
    return {name: _empty(count, array) for name, array in rows.items()}


def _empty(count: int, like: np.ndarray) -> np.ndarray:
    if like.ndim == 1:
        return np.empty(count, like.dtype)
    # Arrow's allocator reuses large blocks, where NumPy's has the kernel clear new pages for each.
    block = pa.allocate_buffer(count * like.shape[1] * like.itemsize)
    return np.frombuffer(block, like.dtype).reshape(count, like.shape[1])
