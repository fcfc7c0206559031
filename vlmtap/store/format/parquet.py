"""Lists and opens a store's Parquet files, and reports damage with the name of the file."""

import io
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import pyarrow as pa
import pyarrow.parquet as pq

from vlmtap.errors import StoreError
from vlmtap.store.backends.base import Location, StoredFile

DAMAGE = (pa.ArrowException, OSError, UnicodeDecodeError)
"""What pyarrow raises on a damaged file."""


class CheckedFile(pq.ParquetFile):
    """A Parquet file that verifies page checksums.

    Page headers and the footer have no checksum, so it also checks the row counts.
    """

    def __init__(self, source: pa.NativeFile | io.RawIOBase) -> None:
        # Read-ahead would merge the small reads of one column into a read of the whole file.
        super().__init__(source, pre_buffer=False, page_checksum_verification=True)
        self.source = source
        groups = map(self.metadata.row_group, range(self.num_row_groups))
        self.counts = [group.num_rows for group in groups]
        if sum(self.counts) != self.metadata.num_rows:
            raise pa.ArrowInvalid("its row groups do not add up")

    def group_of(self, row: int) -> int:
        return bisect_right(list(accumulate(self.counts)), row)

    def chunk(self, group: int, column: str) -> pq.ColumnChunkMetaData:
        """Return the metadata of a column chunk. The column must not be nested."""
        return self.metadata.row_group(group).column(self.reader.column_name_idx(column))

    def read_group(self, group: int, columns: Sequence[str] | None = None) -> pa.Table:
        table = self.read_row_group(group, columns, use_threads=False)
        if len(table) != self.counts[group]:
            raise pa.ArrowInvalid("a row group lacks rows")
        return table

    def groups(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        return (self.read_group(group, columns) for group in range(self.num_row_groups))


def list_parquet(location: Location, prefix: str) -> list[StoredFile]:
    entries = location.list_digests(prefix)
    return sorted(e for e in entries if e.name.endswith(".parquet") and "/" not in e.name[len(prefix) :])


@contextmanager
def open_parquet(location: Location, name: str) -> Iterator[CheckedFile]:
    try:
        with location.open(name) as file:
            parquet = CheckedFile(file)
            # A store's footers have similar sizes, so prefetch enough to get the next in one request.
            location.tail_bytes = max(location.tail_bytes, parquet.metadata.serialized_size * 5 // 4)
            yield parquet
    except FileNotFoundError:
        raise StoreError(f"{location.url}/{name} is gone; open the store again") from None
    except DAMAGE as error:
        raise StoreError(
            f"{location.url}/{name} cannot be read ({' '.join(str(error).split())}); "
            "if it is damaged, delete it and run the job again"
        ) from error
