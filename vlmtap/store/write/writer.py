"""Streams records into a shard, and rewrites existing shards."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import closing

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vlmtap.errors import BadRequestError, StoreError, UnavailableError
from vlmtap.store.format.footer import GroupCounts, footer_metadata, row_digests
from vlmtap.store.format.schema import shard_schema
from vlmtap.store.format.shards import open_shard, read_row_groups, read_shard_ids, shard_ids, shard_name
from vlmtap.store.format.target import ShardTarget
from vlmtap.store.format.token_row_group import group_checksum
from vlmtap.store.write.encoding import PendingRows
from vlmtap.types.record import Record

ROW_GROUP_BYTES = 16 << 20
ROW_GROUP_ROWS = 1024
"""Row groups are kept small, because looking up one id decodes a whole group."""


class _ShardFile:
    """A Parquet writer over an upload, which also collects the footer's metadata."""

    def __init__(self, target: ShardTarget, name: str) -> None:
        self._target = target
        self._upload = target.location.upload(name)
        self._groups: dict[str, GroupCounts] = {c.name: [] for c in target.manifest.columns if not c.one_row}
        # Features do not compress, and trying costs ten times the write itself.
        small = ["id", "output_text", "prompt_token_ids.list.element"]
        for column in target.manifest.columns:
            small += [f"_positions_{column.name}.list.element"]
            small += [f"_patches_{column.name}.list.element.list.element"]
        self._parquet = pq.ParquetWriter(
            self._upload,
            shard_schema(target.manifest),
            compression=dict.fromkeys(small, "zstd"),
            use_dictionary=False,
            write_statistics=["id"],
            write_page_checksum=True,
        )

    @property
    def size(self) -> int:
        return self._upload.size

    def write_row_group(self, table: pa.Table) -> None:
        self._parquet.write_table(table)
        ids = table["id"].to_pylist()
        for name, groups in self._groups.items():
            counts = pc.list_value_length(table[f"_positions_{name}"]).to_numpy()
            groups.append((int(counts.sum()), group_checksum(ids, counts)))

    def publish(self, digests: Mapping[str, str], *, replace: bool = False) -> int:
        """Finish and publish the file. Return its size, or 0 if its name was taken."""
        self._parquet.add_key_value_metadata(footer_metadata(self._target.manifest, digests, self._groups))
        self._parquet.close()
        return self.size if self._target.publish(self._upload, replace=replace) else 0

    def close(self) -> None:
        self._upload.discard()


class ShardWriter:
    """Writes the shard of one batch of ids. Its methods block; call them from one thread at a time."""

    def __init__(self, target: ShardTarget, ids: Sequence[str]) -> None:
        self.name = shard_name(ids, target.prefix)
        self._target = target
        self._batch = set(ids)
        self._written: set[str] = set()
        self._digests: dict[str, str] = {}
        self._rows = PendingRows(target.manifest)
        self._file: _ShardFile | None = None
        self._ended = False

    @property
    def size(self) -> int:
        """Bytes written or buffered so far."""
        return self._rows.nbytes + (self._file.size if self._file else 0)

    def exists(self) -> bool:
        return self._target.location.exists(self.name)

    def stored_ids(self) -> set[str]:
        """Return the ids in an existing shard of this name. The batch's other ids need a new writer."""
        return set(read_shard_ids(self._target.url, self.name).to_pylist()) if self.exists() else set()

    def write(self, record: Record, digest: str | None = None) -> None:
        """Add a row. After a RequestError the row is left out, and the writer can go on."""
        self._check_open()
        if record.id in self._written:
            raise BadRequestError(f"the id {record.id!r} occurs twice; ids must be unique")
        if record.id not in self._batch:
            raise BadRequestError(f"the id {record.id!r} is not in this shard's batch")
        self._rows.add(record)
        self._written.add(record.id)
        if digest is not None:
            self._digests[record.id] = digest
        if self._rows.nbytes >= ROW_GROUP_BYTES or len(self._rows) >= ROW_GROUP_ROWS:
            try:
                self._flush()
            except BaseException:
                self.abort()
                raise

    def commit(self) -> int:
        """Publish the shard, and return the bytes added to the store. Every written row is then stored.

        Raises UnavailableError if another writer came first with fewer rows; retry the batch then.
        """
        self._check_open()
        try:
            self._flush()
            if self._file is None:
                return 0
            size = self._file.publish(self._digests)
            if not size and not self._written <= self.stored_ids():
                raise UnavailableError(f"another attempt stored {self.name} first, with other rows")
            return size
        finally:
            self.abort()

    def abort(self) -> None:
        """Drop whatever is not committed. Safe at any time, and more than once."""
        self._ended = True
        self._rows.clear()
        if self._file is not None:
            self._file.close()

    def _check_open(self) -> None:
        if self._ended:
            raise StoreError(f"the writer of {self.name} has already committed, failed or been aborted")

    def _flush(self) -> None:
        if self._rows:
            self._file = self._file or _ShardFile(self._target, self.name)
            self._file.write_row_group(self._rows.table())
            self._rows.clear()


def remove_rows(target: ShardTarget, name: str, ids: Collection[str]) -> None:
    """Replace a shard, in one step, by a copy without `ids`, or delete it if nothing else is left."""
    with open_shard(target.location, target.manifest, name) as shard:
        kept = any(row_id not in ids for row_id in shard_ids(shard).to_pylist())
        digests = row_digests(shard)
    if not kept:
        target.check()
        target.location.delete(name)
        return
    rewrite_shard(target, name, read_row_groups(target.location, target.manifest, name, skip=ids), digests)


def rewrite_shard(
    target: ShardTarget, name: str, groups: Iterable[pa.Table], digests: Mapping[str, str]
) -> None:
    """Atomically replace a shard with one that consists of `groups`."""
    schema = shard_schema(target.manifest)
    kept: dict[str, str] = {}
    with closing(_ShardFile(target, name)) as copy:
        for table in groups:
            copy.write_row_group(table.cast(schema))
            kept |= {row_id: digests[row_id] for row_id in table["id"].to_pylist() if row_id in digests}
        copy.publish(kept, replace=True)
