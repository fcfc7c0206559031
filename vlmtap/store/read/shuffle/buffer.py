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
        self._piece, self._used = next(pieces), 0
        self._held = _empty_like(self._piece, capacity)
        for span, piece, own in self._read(capacity):
            for name, array in piece.items():
                self._held[name][span] = array[own]

    def draw(self, places: np.ndarray, refills: int) -> Rows:
        """Return the rows in the slots `places`, and refill the first `refills` of those slots."""
        batch = _empty_like(self._held, len(places))
        labels = {name: np.empty(refills, x.dtype) for name, x in self._held.items() if x.ndim == 1}
        for span, piece, own in self._read(refills):
            for name, array in piece.items():
                if name in labels:
                    labels[name][span] = array[own]
                else:
                    _exchange(self._held[name], places[span], array[own], batch[name][span])
        for name, held in self._held.items():
            if name in labels:  # These are small, so one pass costs less than one for each piece.
                _gather(held, places, batch[name])
                held[places[:refills]] = labels[name]
            else:
                _gather(held, places[refills:], batch[name][refills:])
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
