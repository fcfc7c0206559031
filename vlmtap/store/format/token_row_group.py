"""Reads one Parquet row group of a `[rows, width]` tap as NumPy arrays with a row for each token."""

import json
import zlib
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vlmtap.store.format.pages import ROW_COUNT_MISMATCH, is_plain, read_pages
from vlmtap.store.format.parquet import CheckedFile
from vlmtap.types.record import Column

Rows = dict[str, np.ndarray]
"""Arrays of equal length, by name: `features` of shape `[rows, width]`, and `ids`.

A per-token tap also has `positions` and `is_image`, and a top-k tap has `indices`.
"""

# The NumPy dtype that holds each stored dtype. NumPy has no bfloat16, so int16 holds its bits.
CARRIERS: dict[str, np.dtype] = {
    "float32": np.dtype("<f4"),
    "float16": np.dtype("<f2"),
    "bfloat16": np.dtype("<i2"),
}

_BATCH_BYTES = 1 << 20


class TokenRowGroup:
    """The token rows of a row group, without the ids in `skip`.

    Ids and positions are read on construction, and features on iteration.
    """

    def __init__(self, file: CheckedFile, group: int, column: Column, skip: Collection[str]) -> None:
        self._file, self._group, self._column = file, group, column
        table = file.read_group(group, ["id", f"_positions_{column.name}"])
        ids, self._positions = (values.combine_chunks() for values in table.columns)
        self._ids = ids.to_numpy(zero_copy_only=False)
        self._counts = np.diff(self._positions.offsets).astype(np.int64)
        self._kept = np.repeat([row_id not in skip for row_id in self._ids], self._counts) if skip else None
        self.rows = int(self._counts.sum() if self._kept is None else self._kept.sum())
        self.checksum = group_checksum(self._ids.tolist(), self._counts)

    def __iter__(self) -> Iterator[Rows]:
        """Yield one page at a time, so that it is still in the CPU's cache when the caller copies it."""
        if not self.rows:
            return
        labels, width, carrier = self._labels(), self._column.width, CARRIERS[self._column.dtype]
        values = row = 0
        for count, data in self._pages((self._counts * width * carrier.itemsize).tolist()):
            features = np.frombuffer(data, carrier).reshape(-1, width)
            span = slice(row, row + len(features))
            values, row = values + count, span.stop
            rows = {"features": features} | {label: array[span] for label, array in labels.items()}
            yield rows if self._kept is None else {key: x[self._kept[span]] for key, x in rows.items()}
        if values != len(self._counts):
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
            return read_pages(self._file.source, chunk, lengths)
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
