"""A shuffle buffer: each batch is drawn at random from it, and the next rows read take the freed places."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from vlmtap.store.token_group import Rows


def mix(
    pieces: Iterator[Rows], total: int, sizes: Iterator[int], capacity: int, rng: np.random.Generator
) -> Iterator[Rows]:
    """The `total` rows of `pieces` in batches of `sizes`, which add up to it and are at most `capacity`."""
    if not total:
        return
    capacity = min(capacity, total)
    buffer = _Buffer(pieces, capacity)
    unread, emptied = total - capacity, np.empty(0, np.int64)
    deck = emptied
    while unread:
        # Dealing from a deck takes a third of the time that a new draw for each batch does.
        if len(deck) < (size := next(sizes)):
            deck = rng.permutation(capacity)
        places, deck = deck[:size], deck[size:]
        refills = min(unread, len(places))
        yield buffer.draw(places, refills)
        unread, emptied = unread - refills, places[refills:]
    places = rng.permutation(np.delete(np.arange(capacity), emptied))
    for size in sizes:
        yield buffer.draw(places[:size], refills=0)
        places = places[size:]


class _Buffer:
    def __init__(self, pieces: Iterator[Rows], capacity: int) -> None:
        self._pieces = pieces
        self._piece = next(pieces)
        self._held = _empty_like(self._piece, capacity)
        for span, rows in self._read(capacity):
            for name, array in rows.items():
                self._held[name][span] = array

    def draw(self, places: np.ndarray, refills: int) -> Rows:
        """The rows at `places`. The first `refills` of those places get new rows."""
        batch = _empty_like(self._held, len(places))
        # Piece by piece, so that a place is still in the CPU's cache when it is refilled.
        for span, rows in self._read(refills):
            self._copy_out(places, span, batch)
            for name, array in rows.items():
                self._held[name][places[span]] = array
        self._copy_out(places, slice(refills, None), batch)
        return batch

    def _copy_out(self, places: np.ndarray, span: slice, batch: Rows) -> None:
        for name, array in self._held.items():
            # In its default mode, `take` goes through a temporary copy.
            array.take(places[span], axis=0, out=batch[name][span], mode="clip")

    def _read(self, count: int) -> Iterator[tuple[slice, Rows]]:
        """The next `count` rows in pieces, each with its span among them."""
        done = 0
        while done < count:
            piece = self._piece if len(self._piece["ids"]) else next(self._pieces)
            size = min(count - done, len(piece["ids"]))
            self._piece = {name: array[size:] for name, array in piece.items()}
            yield slice(done, done + size), {name: array[:size] for name, array in piece.items()}
            done += size


def _empty_like(rows: Rows, count: int) -> Rows:
    return {name: _empty(count, array) for name, array in rows.items()}


def _empty(count: int, like: np.ndarray) -> np.ndarray:
    if like.ndim == 1:
        return np.empty(count, like.dtype)
    # Arrow's allocator reuses large blocks, where NumPy's has the kernel clear new pages for each.
    block = pa.allocate_buffer(count * like.shape[1] * like.itemsize)
    return np.frombuffer(block, like.dtype).reshape(count, -1)
