"""Joins the pieces of one want: steps end to end, ranks side by side."""

from collections import Counter, defaultdict

import numpy as np
import torch

from vlmtap.actors.protocol import Piece
from vlmtap.errors import CaptureError
from vlmtap.taps import Pool


class Gather:
    def __init__(self, point: str, width: int, positions: np.ndarray, pool: Pool | None) -> None:
        self.point, self.width, self.positions, self.pool = point, width, positions, pool
        self._tensors: dict[int, list[torch.Tensor]] = defaultdict(list)
        self._received: Counter[int] = Counter()

    def add(self, piece: Piece, tensor: torch.Tensor) -> None:
        due = self._received[piece.shard]
        if piece.first != due or len(tensor) != (1 if self.pool else piece.count):
            raise CaptureError(f"{self.point}: row {piece.first} arrived where row {due} was due")
        self._tensors[piece.shard].append(tensor)
        self._received[piece.shard] += piece.count
        if (width := self._width_with(0)) > self.width:
            raise CaptureError(f"{self.point} is {width} wide in the engine, but {self.width} by its config")

    def has_rows_before(self, end: int) -> bool:
        """Whether every shard has delivered every wanted position below `end`."""
        needed = int(self.positions.searchsorted(end))
        return needed == 0 or self._width_with(needed) == self.width

    def rows(self, positions: np.ndarray) -> torch.Tensor:
        """`[len(positions), width]`, for a want that is not pooled."""
        index = self.positions.searchsorted(positions)
        shards = []
        for _, tensors in sorted(self._tensors.items()):
            shard = _join(tensors, dim=0)
            whole = np.array_equal(index, np.arange(len(shard)))
            shards.append(shard if whole else shard[torch.from_numpy(index)])
        return _join(shards, dim=1)

    def partial_pool(self) -> torch.Tensor:
        """The `[1, width]` float32 sum or maximum, for a pooled want."""
        reduce = torch.sum if self.pool == "mean" else torch.amax
        shards = [_join(tensors, dim=0) for _, tensors in sorted(self._tensors.items())]
        return _join([reduce(shard, dim=0, keepdim=True) for shard in shards], dim=1)

    def _width_with(self, rows: int) -> int:
        return sum(
            tensors[0].shape[1] for shard, tensors in self._tensors.items() if self._received[shard] >= rows
        )


def _join(tensors: list[torch.Tensor], dim: int) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)
