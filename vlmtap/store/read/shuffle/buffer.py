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
    unread, emptied = total - capacity, np.empty(0, np.int64)
    permutation = emptied
    while unread:
        # Slicing one permutation takes a third of the time of a new sample for each batch.
        if len(permutation) < (size := next(sizes)):
            permutation = rng.permutation(capacity)
        places, permutation = permutation[:size], permutation[size:]
        refills = min(unread, len(places))
        yield buffer.draw(places, refills)
        unread, emptied = unread - refills, places[refills:]
    places = rng.permutation(np.delete(np.arange(capacity), emptied))
    for size in sizes:
        yield buffer.draw(places[:size], refills=0)
        places = places[size:]


def take_rows(rows: Rows, places: np.ndarray) -> Rows:
    """Return a copy of the rows at `places`."""
    taken = _empty_like(rows, len(places))
    for name, values in rows.items():
        _gather(values, places, taken[name])
    return taken


class _Buffer:
    def __init__(self, pieces: Iterator[Rows], capacity: int) -> None:
        self._pieces = pieces
        self._piece = next(pieces)
        self._held = _empty_like(self._piece, capacity)
        for span, rows in self._read(capacity):
            for name, array in rows.items():
                self._held[name][span] = array

    def draw(self, places: np.ndarray, refills: int) -> Rows:
        """Return the rows in the slots `places`, and refill the first `refills` of those slots."""
        batch = _empty_like(self._held, len(places))
        for span, rows in self._read(refills):
            for name, held in self._held.items():
                _exchange(held, places[span], rows[name], batch[name][span])
        for name, held in self._held.items():
            _gather(held, places[refills:], batch[name][refills:])
        return batch

    def _read(self, count: int) -> Iterator[tuple[slice, Rows]]:
        """Yield the next `count` rows in pieces, each with its slice of `range(count)`."""
        done = 0
        while done < count:
            piece = self._piece if len(self._piece["ids"]) else next(self._pieces)
            size = min(count - done, len(piece["ids"]))
            self._piece = {name: array[size:] for name, array in piece.items()}
            yield slice(done, done + size), {name: array[:size] for name, array in piece.items()}
            done += size


def _exchange(held: np.ndarray, places: np.ndarray, new: np.ndarray, out: np.ndarray) -> None:
    """Copies the rows at `places` to `out`, and puts `new` in their place."""
    # In small steps, so that a place is still in the CPU's cache when it is refilled.
    step = max(_STEP_BYTES // held.strides[0], 1)
    for start in range(0, len(places), step):
        part = slice(start, start + step)
        _gather(held, places[part], out[part])
        held[places[part]] = new[part]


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
