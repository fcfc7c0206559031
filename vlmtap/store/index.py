"""Which shard holds which id: one Parquet file, sorted by id."""

import hashlib
import io
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vlmtap.store.location import Entry, Location
from vlmtap.store.scratch import open_scratch, read_each
from vlmtap.store.shards import read_shard_ids

INDEX = "_index/ids.parquet"
_SCHEMA = pa.schema({"id": pa.string(), "shard": pa.string(), "shard_bytes": pa.int64()})

Duplicates = dict[str, set[str]]
"""By shard, the ids whose row does not count, because another shard has one that does."""


def fingerprint(shards: Sequence[Entry]) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for name, size in shards:
        digest.update(f"{name} {size}\n".encode())
    return digest.hexdigest()


class Index:
    def __init__(self, file: pa.NativeFile | io.RawIOBase) -> None:
        self.file = file
        self._parquet = pq.ParquetFile(file, pre_buffer=False)
        self._lock = threading.Lock()
        self.fingerprint = (self._parquet.schema_arrow.metadata or {}).get(b"shards", b"").decode()
        """Of the shards that it was built from."""
        metadata = self._parquet.metadata
        ranges = (metadata.row_group(n).column(0).statistics for n in range(metadata.num_row_groups))
        # Parquet keeps no minimum or maximum of very long ids.
        self._ranges = [(r.min, r.max) if r is not None and r.has_min_max else None for r in ranges]
        self._last_searched: tuple[int, pa.Table] | None = None

    def __len__(self) -> int:
        return self._parquet.metadata.num_rows

    def tables(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        return (self._read(group, columns) for group in range(len(self._ranges)))

    def find(self, row_id: str) -> str | None:
        """The name of the shard that holds an id."""
        for group, bounds in enumerate(self._ranges):
            if bounds is None or bounds[0] <= row_id <= bounds[1]:
                searched = self._last_searched
                if searched is None or searched[0] != group:
                    searched = self._last_searched = group, self._read(group, ["id", "shard"])
                row = pc.index(searched[1]["id"], row_id).as_py()
                if row >= 0:
                    return searched[1]["shard"][row].as_py()
        return None

    def _read(self, group: int, columns: list[str] | None) -> pa.Table:
        with self._lock:
            return self._parquet.read_row_group(group, columns, use_threads=False)


def read_index(location: Location) -> Index | None:
    """The index that the last finished job left. One that is cut short is as good as none."""
    try:
        return Index(location.open(INDEX))
    except (FileNotFoundError, pa.ArrowInvalid):
        return None


def update_index(location: Location, shards: Sequence[Entry], old: Index | None) -> tuple[Index, Duplicates]:
    """`old` if it matches `shards`; else a temporary index, for which only changed shards are read.

    Of two rows with one id, the one in `old` counts, else the one whose shard's name sorts first.
    """
    if old is not None and old.fingerprint == fingerprint(shards):
        return old, {}

    def read(shard: Entry) -> pa.Table:
        ids = read_shard_ids(location.url, shard.name)
        return pa.table(
            [ids, pa.repeat(shard.name, len(ids)), pa.repeat(shard.size, len(ids))], _SCHEMA.names
        )

    listing = pa.table([[s.name for s in shards], [s.size for s in shards]], schema=_SCHEMA.remove(0))
    duplicates: Duplicates = defaultdict(set)
    with open_scratch() as scratch, tempfile.NamedTemporaryFile(prefix="vlmtap-") as file:
        scratch.load("listing", listing.schema, [listing])
        scratch.load("known", _SCHEMA, () if old is None else old.tables())
        changed = [
            Entry(row["shard"], row["shard_bytes"])
            for table in scratch.query(
                "FROM listing ANTI JOIN (SELECT DISTINCT shard, shard_bytes FROM known) "
                "USING (shard, shard_bytes)"
            )
            for row in table.to_pylist()
        ]
        scratch.load("fresh", _SCHEMA, read_each(read, changed))
        ordered = scratch.query(
            "SELECT id, shard, shard_bytes FROM ("
            "  SELECT *, false AS is_fresh FROM known SEMI JOIN listing USING (shard, shard_bytes)"
            "  UNION ALL SELECT *, true FROM fresh"
            ") ORDER BY id, is_fresh, shard"
        )
        schema = _SCHEMA.with_metadata({"shards": fingerprint(shards)})
        with pq.ParquetWriter(file.name, schema, compression="zstd", write_statistics=["id"]) as writer:
            previous = pa.nulls(1, pa.string())
            for table in ordered:
                ids = table["id"].combine_chunks()
                repeated = pc.equal(ids, pa.concat_arrays([previous, ids[:-1]])).fill_null(False)
                previous = ids[-1:]
                for row in table.filter(repeated).to_pylist():
                    duplicates[row["shard"]].add(row["id"])
                writer.write_table(table.filter(pc.invert(repeated)))
        return Index(pa.OSFile(file.name)), dict(duplicates)  # the open file outlives its name
