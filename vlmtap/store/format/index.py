"""The index, which maps each id to its shard. It is one Parquet file, sorted by id."""

import hashlib
import io
import json
import tempfile
import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vlmtap.errors import StoreError
from vlmtap.store.backends.base import Location, StoredFile
from vlmtap.store.format.manifest import Manifest
from vlmtap.store.format.parquet import DAMAGE, CheckedFile, list_parquet
from vlmtap.store.format.scratch import explaining_temporary_files, open_scratch, read_each
from vlmtap.store.format.shards import SHARDS, open_shard, shard_ids

INDEX = "_index/ids.parquet"
_SCHEMA = pa.schema({"id": pa.string(), "shard": pa.string(), "shard_bytes": pa.int64()})

Duplicates = dict[str, set[str]]
"""For each shard, the ids to skip because their valid row is in another shard."""

_Range = tuple[str, str] | None
"""A row group's first and last id."""

_RANGES_CHECKSUM = b"vlmtap.ranges"
_LONGEST_BOUND = 1000
_SHARDS_NAMED = 10


class DamagedIndexError(StoreError):
    """The index is unreadable. Callers rebuild it, since the shards hold all of its information."""


@contextmanager
def _noticing_damage() -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        raise DamagedIndexError(f"the index of ids cannot be read: {' '.join(str(error).split())}") from error


def _range(first: str, last: str) -> _Range:
    """Return a row group's id range, or None for very long ids, of which Parquet keeps no statistics."""
    return (first, last) if max(len(first), len(last)) <= _LONGEST_BOUND else None


def _checksum(ranges: list[_Range]) -> bytes:
    """Hash the row groups' id ranges.

    Look-ups trust them to skip groups, and no page checksum covers them.
    """
    return hashlib.blake2b(json.dumps(ranges).encode(), digest_size=8).hexdigest().encode()


def fingerprint(shards: Sequence[StoredFile]) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for shard in shards:
        digest.update(f"{shard.name} {shard.size}\n".encode())
    return digest.hexdigest()


class Index:
    """An open index file. Any method that finds damage raises DamagedIndexError."""

    @_noticing_damage()
    def __init__(self, file: pa.NativeFile | io.RawIOBase) -> None:
        self.file = file
        self._parquet = CheckedFile(file)
        if self._parquet.schema_arrow != _SCHEMA:
            raise pa.ArrowInvalid("it has other columns")
        self._lock = threading.Lock()
        self.fingerprint = (self._parquet.schema_arrow.metadata or {}).get(b"shards", b"").decode()
        """The `fingerprint` of the shards from which the index was built."""
        metadata = self._parquet.metadata
        ranges = (metadata.row_group(n).column(0).statistics for n in range(metadata.num_row_groups))
        self._ranges = [_range(r.min, r.max) if r is not None and r.has_min_max else None for r in ranges]
        if (metadata.metadata or {}).get(_RANGES_CHECKSUM) not in (None, _checksum(self._ranges)):
            raise pa.ArrowInvalid("its footer fails a checksum")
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
        with self._lock, _noticing_damage():
            return self._parquet.read_group(group, columns)


@dataclass(frozen=True)
class StoreContents:
    """A snapshot of a store: its shards, their index, and any duplicate or lost rows."""

    shards: Sequence[StoredFile]
    index: Index
    duplicates: Duplicates
    lost: dict[str, int]
    """For each shard, how many ids the earlier index listed there that are now in no shard."""

    def describe_loss(self, url: str) -> str:
        names = sorted(self.lost)
        listed = ", ".join(names[:_SHARDS_NAMED]) + (", ..." if len(names) > _SHARDS_NAMED else "")
        return f"{url} has lost {sum(self.lost.values()):,} of its rows, which were in {listed}"


def read_index(location: Location, *, check_pages: bool = False) -> Index | None:
    """Open the index that the last finished job wrote. Return None if it is missing or damaged."""
    try:
        index = Index(location.open(INDEX))
        if check_pages:
            deque(index.tables(), maxlen=0)
    except (FileNotFoundError, DamagedIndexError):
        return None
    return index


def find_contents(location: Location, manifest: Manifest, old: Index | None) -> StoreContents:
    """List the store's shards, and pair them with an index that matches.

    That is `old` if it is up to date. Otherwise a temporary index is built, for which only the changed shards
    are read. Of two rows with one id, the one in `old` is kept, or else the one whose shard's name sorts
    first.
    """
    shards = list_parquet(location, SHARDS)
    if old is not None:
        if old.fingerprint == fingerprint(shards):
            return StoreContents(shards, old, {}, {})
        with suppress(DamagedIndexError):
            return _build(location, manifest, shards, old)
    return _build(location, manifest, shards, None)


def _build(
    location: Location, manifest: Manifest, shards: Sequence[StoredFile], old: Index | None
) -> StoreContents:
    def read(shard: StoredFile) -> pa.Table:
        with open_shard(location, manifest, shard.name) as file:
            ids = shard_ids(file)
        return pa.table(
            [ids, pa.repeat(shard.name, len(ids)), pa.repeat(shard.size, len(ids))], _SCHEMA.names
        )

    listing = pa.table([[s.name for s in shards], [s.size for s in shards]], schema=_SCHEMA.remove(0))
    with (
        explaining_temporary_files(),
        open_scratch() as scratch,
        tempfile.NamedTemporaryFile(prefix="vlmtap-") as file,
    ):
        scratch.load("listing", listing.schema, [listing])
        scratch.load("known", _SCHEMA, () if old is None else old.tables())
        changed = [
            StoredFile(row["shard"], row["shard_bytes"])
            for table in scratch.query(
                "FROM listing ANTI JOIN (SELECT DISTINCT shard, shard_bytes FROM known) "
                "USING (shard, shard_bytes)"
            )
            for row in table.to_pylist()
        ]
        scratch.load("fresh", _SCHEMA, read_each(read, changed))
        lost = {
            row["shard"]: row["ids"]
            for table in scratch.query(
                "SELECT shard, count(*) AS ids FROM known ANTI JOIN listing USING (shard, shard_bytes) "
                "ANTI JOIN fresh USING (id) GROUP BY shard"
            )
            for row in table.to_pylist()
        }
        ordered = scratch.query(
            "SELECT id, shard, shard_bytes FROM ("
            "  SELECT *, false AS is_fresh FROM known SEMI JOIN listing USING (shard, shard_bytes)"
            "  UNION ALL SELECT *, true FROM fresh"
            ") ORDER BY id, is_fresh, shard"
        )
        duplicates = _write(file.name, fingerprint(shards), ordered)
        index = Index(pa.OSFile(file.name))  # the open file stays readable once deleted
    return StoreContents(shards, index, duplicates, lost)


def _write(path: str, shards_fingerprint: str, ordered: Iterator[pa.Table]) -> Duplicates:
    """Write an index of each id's first row, and return the other rows as duplicates."""
    duplicates: Duplicates = defaultdict(set)
    ranges: list[_Range] = []
    schema = _SCHEMA.with_metadata({"shards": shards_fingerprint})
    with pq.ParquetWriter(
        path, schema, compression="zstd", write_statistics=["id"], write_page_checksum=True
    ) as writer:
        previous = pa.nulls(1, pa.string())
        for table in ordered:
            ids = table["id"].combine_chunks()
            repeated = pc.equal(ids, pa.concat_arrays([previous, ids[:-1]])).fill_null(False)
            previous = ids[-1:]
            for row in table.filter(repeated).to_pylist():
                duplicates[row["shard"]].add(row["id"])
            if len(firsts := table.filter(pc.invert(repeated))):
                writer.write_table(firsts)
                ranges.append(_range(firsts["id"][0].as_py(), firsts["id"][-1].as_py()))
        writer.add_key_value_metadata({_RANGES_CHECKSUM: _checksum(ranges)})
    return dict(duplicates)
