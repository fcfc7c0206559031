"""A shuffle buffer: each batch is drawn at random from it, and the next rows read take the freed places."""

from collections.abc import Iterator

import numpy as np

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
    while unread:
        places = rng.choice(capacity, next(sizes), replace=False)
        yield buffer.take(places)
        refilled, emptied = places[:unread], places[unread:]
        buffer.fill(refilled)
        unread -= len(refilled)
    places = rng.permutation(np.delete(np.arange(capacity), emptied))
    for size in sizes:
        yield buffer.take(places[:size])
        places = places[size:]


class _Buffer:
    def __init__(self, pieces: Iterator[Rows], capacity: int) -> None:
        self._pieces = pieces
        self._piece = next(pieces)
        self._held = {
            name: np.empty((capacity, *array.shape[1:]), array.dtype) for name, array in self._piece.items()
        }
        self.fill(np.arange(capacity))

    def take(self, places: np.ndarray) -> Rows:
        return {name: array.take(places, axis=0) for name, array in self._held.items()}

    def fill(self, places: np.ndarray) -> None:
        while len(places):
            if not len(self._piece["ids"]):
                self._piece = next(self._pieces)
            count = min(len(places), len(self._piece["ids"]))
            for name, array in self._piece.items():
                self._held[name][places[:count]] = array[:count]
            self._piece = {name: array[count:] for name, array in self._piece.items()}
            places = places[count:]
