"""Collects the rows of one `CaptureSpec` from every step and rank into one tensor."""

import numpy as np
import torch

from vlmtap.actors.protocol import CaptureSpec, RowRange, TensorInfo
from vlmtap.errors import CaptureError
from vlmtap.taps.parser import split_at_pool


class RowAccumulator:
    """Fills `[points, rows, width]`, and checks that each row of each shard arrives once and in order."""

    def __init__(self, spec: CaptureSpec, width: int) -> None:
        self.spec, self.width = spec, width
        self.positions = np.frombuffer(spec.rows, np.int64)
        self.shape = len(spec.points), 1 if split_at_pool(spec.ops)[1] else len(self.positions), width
        self._width_and_dtype: tuple[int, str] | None = None
        self._received = np.zeros((len(spec.points), 1), np.int64)
        """`[points, shards]`: how many rows have arrived."""

    def add(self, tensor_info: TensorInfo, row_range: RowRange, values: np.ndarray) -> None:
        """Store one row range. `values` is uint8 `[len(tensor_info.members), rows, bytes per row]`."""
        if self._width_and_dtype is None:
            self._width_and_dtype = tensor_info.width, tensor_info.dtype
            self._dtype = getattr(torch, tensor_info.dtype)
            self._bytes = np.empty((*self.shape[:2], self.width * self._dtype.itemsize), np.uint8)
            self._received = np.zeros((self.shape[0], self.width // tensor_info.width), np.int64)
        point, shards = self.spec.points[tensor_info.members[0]], self._received.shape[1]
        if (
            self._width_and_dtype != (tensor_info.width, tensor_info.dtype)
            or self.width % tensor_info.width
            or tensor_info.shard >= shards
        ):
            raise CaptureError(f"{point} is not {self.width} wide in the engine, as it is by its config")
        expected = self._received[tensor_info.members, tensor_info.shard]
        if (expected != row_range.first).any():
            wrong = expected[expected != row_range.first][0]
            raise CaptureError(f"{point}: row {row_range.first} arrived where row {wrong} was due")
        _, rows, size = values.shape
        columns = slice(tensor_info.shard * size, (tensor_info.shard + 1) * size)
        self._bytes[tensor_info.members, row_range.first : row_range.first + rows, columns] = values
        self._received[tensor_info.members, tensor_info.shard] += row_range.count

    def missing(self, end: int) -> str | None:
        """Return a point that still lacks a row below position `end` in some shard, or None."""
        incomplete = (self._received < self.positions.searchsorted(end)).any(1)
        return self.spec.points[int(incomplete.argmax())] if incomplete.any() else None

    def rows(self, positions: np.ndarray | None = None) -> torch.Tensor:
        """Return `[points, len(positions), width]`.

        For a pooled spec, omit `positions` to get its one row.
        """
        values = torch.from_numpy(self._bytes).view(self._dtype)
        if positions is None:
            return values
        index = self.positions.searchsorted(positions)
        leading = np.array_equal(index, np.arange(len(index)))
        return values[:, : len(index)] if leading else values[:, torch.from_numpy(index)]
