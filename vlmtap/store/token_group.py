"""One row group of a `[rows, width]` tap, as token rows."""

import zlib
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa

from vlmtap.record import Column
from vlmtap.store.parquet import CheckedFile

Rows = dict[str, np.ndarray]
"""Arrays of one length: `features` and `ids`, and for a `[rows, width]` tap `positions` and `is_image`.

A top-k tap also has `indices`.
"""

# NumPy has no bfloat16, so those values travel as their bits.
CARRIERS: dict[str, np.dtype] = {
    "float32": np.dtype("<f4"),
    "float16": np.dtype("<f2"),
    "bfloat16": np.dtype("<i2"),
}

# A piece this small is still in the CPU's cache when its reader copies it.
_PIECE_BYTES = 1 << 20


class TokenGroup:
    """The rows of all ids but `skip`. Their labels are read at once, and their features on iteration."""

    def __init__(self, file: CheckedFile, group: int, column: Column, skip: Collection[str]) -> None:
        self._file, self._group, self._column = file, group, column
        fields = ["id", f"_positions_{column.name}", f"_patches_{column.name}"]
        table = file.read_group(group, fields)
        ids, positions, patches = (table[field].combine_chunks() for field in fields)
        ids = ids.to_numpy(zero_copy_only=False)
        self._edges = positions.offsets.to_numpy().astype(np.int64)
        counts = np.diff(self._edges)
        self._labels = {
            "ids": np.repeat(ids, counts),
            "positions": positions.flatten().to_numpy(),
            "is_image": patches.flatten().flatten().to_numpy()[::4] >= 0,
        }
        self._kept = np.repeat([row_id not in skip for row_id in ids], counts) if skip else None
        self.rows = int(counts.sum() if self._kept is None else self._kept.sum())
        self.checksum = zlib.crc32(repr(ids.tolist()).encode() + counts.tobytes())

    def __iter__(self) -> Iterator[Rows]:
        if not self.rows:
            return
        name, width, carrier = self._column.name, self._column.width, CARRIERS[self._column.dtype]
        byte_edges = self._edges * width * carrier.itemsize
        step = max(_PIECE_BYTES * (len(byte_edges) - 1) // int(byte_edges[-1]), 1)
        first = 0
        labels = dict(self._labels)
        if self._column.has_indices:
            lists = self._file.read_group(self._group, [f"_indices_{name}"]).column(0).combine_chunks()
            if not np.array_equal(lists.offsets, self._edges):
                raise pa.ArrowInvalid("a tap does not hold indices for each position")
            labels["indices"] = lists.flatten().flatten().to_numpy().reshape(-1, width)
        for batch in self._file.iter_batches(step, [self._group], [name], use_threads=False):
            end = first + len(batch)
            data = _joined(batch.column(0), byte_edges[first : end + 1])
            span, first = slice(self._edges[first], self._edges[end]), end
            rows = {"features": np.frombuffer(data, carrier).reshape(-1, width)}
            rows |= {label: array[span] for label, array in labels.items()}
            yield (
                rows if self._kept is None else {key: array[self._kept[span]] for key, array in rows.items()}
            )
        if first != len(byte_edges) - 1:
            raise pa.ArrowInvalid("a row group lacks rows")


def _joined(blobs: pa.LargeBinaryArray, expected_edges: np.ndarray) -> pa.Buffer:
    _, offsets, data = blobs.buffers()
    edges = np.frombuffer(offsets, np.int64, len(blobs) + 1, 8 * blobs.offset)
    if (edges - edges[0] != expected_edges - expected_edges[0]).any():
        raise pa.ArrowInvalid(
            "a tap does not hold one row for each position"
        )  # `open_parquet` names the file
    return data[edges[0] : edges[-1]]
