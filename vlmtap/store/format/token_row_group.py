"""Reads one Parquet row group of a `[rows, width]` tap as NumPy arrays with a row for each token."""

import json
import zlib
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vlmtap.store.format.packing import is_packed, row_dtype, unpack
from vlmtap.store.format.pages import ROW_COUNT_MISMATCH, is_plain, read_pages
from vlmtap.store.format.parquet import CheckedFile
from vlmtap.types.record import Column

Rows = dict[str, np.ndarray]
"""Arrays of equal length, by name: `features` of shape `[rows, width]`, and `ids`.

A per-token tap also has `positions` and `is_image`, and a top-k tap has `indices`.
"""

_BATCH_BYTES = 1 << 20


class StoredRun(NamedTuple):
    """The stored bytes of several consecutive ids, with the number of token rows that each id has."""

    ids: np.ndarray
    counts: np.ndarray
    data: memoryview


class TokenRowGroup:
    """The token rows of a row group, without the ids in `skip`.

    Ids and positions are read on construction, and features on iteration. Pages are read one at a time, or
    as many together as fit in `run_bytes`.
    """

    def __init__(
        self, file: CheckedFile, group: int, column: Column, skip: Collection[str], run_bytes: int = 0
    ) -> None:
        self._run_bytes = run_bytes
        self._file, self._group, self._column = file, group, column
        table = file.read_group(group, ["id", f"_positions_{column.name}"])
        ids, self._positions = (values.combine_chunks() for values in table.columns)
        self._ids = ids.to_numpy(zero_copy_only=False)
        self._counts = np.diff(self._positions.offsets).astype(np.int64)
        self._kept = np.repeat([row_id not in skip for row_id in self._ids], self._counts) if skip else None
        self.rows = int(self._counts.sum() if self._kept is None else self._kept.sum())
        self.checksum = group_checksum(self._ids.tolist(), self._counts)

    def __iter__(self) -> Iterator[Rows]:
        """Yield one run of pages at a time, which is still in the CPU's cache when the caller copies it."""
        if not self.rows:
            return
        labels, row = self._labels(), 0
        for run in self.stored_runs():
            features = unpack(run.data, self._column)
            span = slice(row, row + len(features))
            row = span.stop
            rows = {"features": features} | {label: array[span] for label, array in labels.items()}
            yield rows if self._kept is None else {key: x[self._kept[span]] for key, x in rows.items()}

    def stored_runs(self) -> Iterator[StoredRun]:
        """Yield the rows as they are stored, including those of the ids in `skip`.

        A run is one or more pages. Packed rows are split, since their floats are up to 32 times as large.
        """
        if not self._counts.any():
            return
        lengths, first = self._counts * row_dtype(self._column).itemsize, 0
        float_bytes = 4 * self._column.width * int(self._counts.max())
        step = max(_BATCH_BYTES // float_bytes, 1) if is_packed(self._column) else len(lengths)
        for count, data in self._pages(lengths.tolist()):
            for start in range(first, first + count, step):
                own = slice(start, min(start + step, first + count))
                size = int(lengths[own].sum())
                yield StoredRun(self._ids[own], self._counts[own], data[:size])
                data = data[size:]
            first += count
        if first != len(lengths):
            raise pa.ArrowInvalid("a row group lacks rows")  # `open_parquet` names the file

    def _labels(self) -> Rows:
        labels = {
            "ids": np.repeat(self._ids, self._counts),
            "positions": self._positions.flatten().to_numpy(),
            "is_image": self._companion("patches")[::4] >= 0,
        }
        if self._column.has_indices:
            labels["indices"] = self._companion("indices").reshape(-1, self._column.width)
        return labels

    def _companion(self, kind: str) -> np.ndarray:
        lists = self._file.read_group(self._group, [f"_{kind}_{self._column.name}"])[0].combine_chunks()
        if lists.offsets != self._positions.offsets:
            raise pa.ArrowInvalid(f"a tap does not hold {kind} for each position")
        return lists.values.values.to_numpy()

    def _pages(self, lengths: list[int]) -> Iterator[tuple[int, memoryview]]:
        if is_plain(chunk := self._file.chunk(self._group, self._column.name)):
            return read_pages(self._file.source, chunk, lengths, self._run_bytes)
        return self._decoded_by_pyarrow(lengths)

    def _decoded_by_pyarrow(self, lengths: list[int]) -> Iterator[tuple[int, memoryview]]:
        """Decode pages with pyarrow, for a shard that another tool has rewritten or compressed."""
        per_batch, done = max(_BATCH_BYTES * len(lengths) // sum(lengths), 1), 0
        for batch in self._file.iter_batches(
            per_batch, [self._group], [self._column.name], use_threads=False
        ):
            values = batch[0].cast(pa.large_binary())
            own = lengths[done : done + len(values)]
            if pc.binary_length(values).to_pylist() != own:
                raise pa.ArrowInvalid(ROW_COUNT_MISMATCH)
            _, offsets, data = values.buffers()
            start = int(np.frombuffer(offsets, np.int64)[values.offset])
            yield len(values), memoryview(data)[start : start + sum(own)]
            done += len(values)


def group_checksum(ids: list[str], counts: np.ndarray) -> int:
    """Return a checksum of a row group's ids and their numbers of token rows. Footers store it."""
    return zlib.crc32(json.dumps(ids).encode() + counts.astype("<i8").tobytes())
