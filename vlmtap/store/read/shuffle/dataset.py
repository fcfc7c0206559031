"""`ShuffledTokens`, the torch IterableDataset that `Store.shuffled` returns."""

import os
from collections.abc import Iterator
from numbers import Integral
from typing import NotRequired, TypedDict, cast

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from vlmtap.errors import UsageError
from vlmtap.store.format.packing import CARRIERS
from vlmtap.store.format.token_row_group import Rows
from vlmtap.store.read.scan import ColumnScan
from vlmtap.store.read.shuffle.buffer import shuffled_batches
from vlmtap.store.read.shuffle.partition import RankPartition, overlaps
from vlmtap.store.read.shuffle.prefetch import read_ahead
from vlmtap.store.read.shuffle.row_group_ranges import find_row_group_ranges, read_row_group_range
from vlmtap.types.record import Column

_RANGES_IN_BUFFER = 32
_MOST_AHEAD_BYTES = 12 << 20
_LABEL_BYTES = 32
"""The bytes that a buffered row needs beside its features: id, position, mask and shuffle indices."""


class TokenBatch(TypedDict):
    """One batch of `Store.shuffled` or `vlmtap.stream`, with a row for each token."""

    features: torch.Tensor
    """`[rows, width]` features, in the model's dtype."""
    ids: np.ndarray
    """`[rows]`: the id, a `str`, of the request that each row comes from."""
    positions: torch.Tensor
    is_image: torch.Tensor
    indices: NotRequired[torch.Tensor]
    """`[rows, k]`: the index of each value. Only a top-k tap has this key."""


class ShuffledTokens(IterableDataset[TokenBatch]):
    """A torch IterableDataset of shuffled token rows. `Store.shuffled` creates it.

    In each epoch, every row appears exactly once across all ranks and DataLoader workers.
    """

    def __init__(
        self,
        scan: ColumnScan,
        batch_size: int,
        seed: int,
        buffer_bytes: int,
        rank: int,
        world_size: int,
    ) -> None:
        check_whole("batch_size", batch_size, 1)
        check_whole("seed", seed, 0)
        self._capacity = buffer_capacity(scan.column, buffer_bytes, batch_size)
        self._scan, self._seed = scan, seed
        self._ahead_bytes = min(int(buffer_bytes) // 8, _MOST_AHEAD_BYTES)
        self._group_ranges = find_row_group_ranges(scan, self._capacity // _RANGES_IN_BUFFER)
        rows = sum(group_range.rows for group_range in self._group_ranges)
        self._partition = RankPartition(rows, batch_size, rank, world_size)
        if rows // world_size < self._partition.batches:
            raise UsageError(
                f"{rows:,} rows in batches of {batch_size:,} would leave one of {world_size} ranks with an "
                "empty batch; use fewer ranks or larger batches"
            )
        # Shared, so that `set_epoch` reaches a DataLoader's persistent workers.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch, which selects the order of the next pass. Give every rank the same number."""
        check_whole("epoch", epoch, 0)
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        """Return the number of batches in an epoch, which is the same on every rank."""
        return self._partition.batches

    def __iter__(self) -> Iterator[TokenBatch]:
        info = get_worker_info()
        wanted, sizes = self._partition.of_worker(*((info.id, info.num_workers) if info else (0, 1)))
        epoch = int(self._epoch)
        order = np.random.default_rng([self._seed, epoch]).permutation(len(self._group_ranges))
        permuted = [self._group_ranges[index] for index in order]
        parts = overlaps((group_range.rows for group_range in permuted), wanted)
        pieces = (
            piece
            for index, rows in parts
            for piece in read_row_group_range(self._scan, permuted[index], rows, self._ahead_bytes // 3)
        )
        rng = np.random.default_rng([self._seed, epoch, wanted.stop])
        # One thread reads and verifies, and another shuffles, while the caller trains.
        ready = read_ahead(pieces, self._ahead_bytes)
        batches = shuffled_batches(ready, len(wanted), sizes, self._capacity, rng)
        for batch in read_ahead(batches, self._ahead_bytes):
            yield as_batch(batch, self._scan.column)


def buffer_capacity(column: Column, buffer_bytes: int, batch_size: int) -> int:
    """Return how many token rows a shuffle buffer holds. It must hold a batch."""
    row_bytes = column.width * (CARRIERS[column.dtype].itemsize + 4 * column.has_indices) + _LABEL_BYTES
    if buffer_bytes // row_bytes < batch_size:
        raise UsageError(
            f"a batch of {batch_size:,} rows needs {batch_size * row_bytes:,} bytes of buffer; "
            "raise buffer_bytes, or lower batch_size"
        )
    return int(buffer_bytes // row_bytes)


def as_batch(rows: Rows, column: Column) -> TokenBatch:
    """Turn the arrays of numbers into tensors, without a copy."""
    batch = {name: values if name == "ids" else torch.from_numpy(values) for name, values in rows.items()}
    return cast(TokenBatch, batch | {"features": feature_tensor(rows, column)})


def feature_tensor(rows: Rows, column: Column) -> torch.Tensor:
    """Return the features as a tensor. They are copied only if their array is read-only."""
    values = torch.from_numpy(np.require(rows["features"], requirements="W"))
    return values if values.is_floating_point() else values.view(getattr(torch, column.dtype))


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The given rank and number of ranks, or else those of torch.distributed."""
    if rank is None and world_size is None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        if os.environ.get("WORLD_SIZE", "1") != "1":
            raise UsageError(
                "WORLD_SIZE is set but torch.distributed has not started, so every rank would read every "
                "row; call init_process_group first, or give rank and world_size"
            )
        return 0, 1
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise UsageError(
            f"give rank and world_size, with 0 <= rank < world_size, not {rank} and {world_size}"
        )
    return rank, world_size


def check_whole(name: str, value: object, least: int) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}")
