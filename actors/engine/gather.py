"""Joins the pieces of one want: steps end to end, ranks side by side, points one above the other."""

import numpy as np
import torch

from vlmtap.actors.protocol import Block, Piece, Want
from vlmtap.errors import CaptureError
from vlmtap.taps import split_at_pool


class Gather:
    def __init__(self, want: Want, width: int) -> None:
        self.want, self.width = want, width
        self.positions = np.frombuffer(want.rows, np.int64)
        self.shape = len(want.points), 1 if split_at_pool(want.ops)[1] else len(self.positions), width
        self._form: tuple[int, str] | None = None
        self._received = np.zeros((len(want.points), 1), np.int64)

    def add(self, block: Block, piece: Piece, values: np.ndarray) -> None:
        """`values` are `[block's members, rows, bytes]`."""
        if self._form is None:
            self._form = block.width, block.dtype
            self._dtype = getattr(torch, block.dtype)
            self._bytes = np.empty((*self.shape[:2], self.width * self._dtype.itemsize), np.uint8)
            self._received = np.zeros((self.shape[0], self.width // block.width), np.int64)
        point, shards = self.want.points[block.members[0]], self._received.shape[1]
        if self._form != (block.width, block.dtype) or self.width % block.width or block.shard >= shards:
            raise CaptureError(f"{point} is not {self.width} wide in the engine, as it is by its config")
        due = self._received[block.members, block.shard]
        if (due != piece.first).any():
            wrong = due[due != piece.first][0]
            raise CaptureError(f"{point}: row {piece.first} arrived where row {wrong} was due")
        _, rows, size = values.shape
        columns = slice(block.shard * size, (block.shard + 1) * size)
        self._bytes[block.members, piece.first : piece.first + rows, columns] = values
        self._received[block.members, block.shard] += piece.count

    def missing(self, end: int) -> str | None:
        """A point of which some shard has not delivered every wanted position below `end`."""
        short = (self._received < self.positions.searchsorted(end)).any(1)
        return self.want.points[int(short.argmax())] if short.any() else None

    def rows(self, positions: np.ndarray | None = None) -> torch.Tensor:
        """`[points, len(positions), width]`. A pooled want has one row, and takes no positions."""
        values = torch.from_numpy(self._bytes).view(self._dtype)
        if positions is None:
            return values
        index = self.positions.searchsorted(positions)
        leading = np.array_equal(index, np.arange(len(index)))
        return values[:, : len(index)] if leading else values[:, torch.from_numpy(index)]
