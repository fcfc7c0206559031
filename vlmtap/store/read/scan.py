"""Streams one column of a store as NumPy arrays."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from vlmtap.store.backends.base import Location
from vlmtap.store.format.manifest import Manifest
from vlmtap.store.format.schema import tap_fields, unpacked
from vlmtap.store.format.shards import open_shard, read_row_groups
from vlmtap.store.format.token_row_group import Rows, TokenRowGroup
from vlmtap.types.record import Column


@dataclass(frozen=True)
class ColumnScan:
    """An iterable over a column's rows, shard by shard. It skips ids whose tap selected nothing."""

    location: Location
    manifest: Manifest
    column: Column
    shards: Mapping[str, Collection[str]]
    """Each shard's name, with the ids to skip in it."""

    def __iter__(self) -> Iterator[Rows]:
        for shard in self.shards:
            yield from self._vectors(shard) if self.column.one_row else self._tokens(shard)

    def _vectors(self, shard: str) -> Iterator[Rows]:
        fields = [field.name for field in tap_fields(self.column)]
        for table in read_row_groups(
            self.location, self.manifest, shard, self.shards[shard], ["id", *fields]
        ):
            for batch in unpacked(table.drop_null(), [self.column]).to_batches():
                arrays = (
                    batch[field].flatten().to_numpy().reshape(-1, self.column.width) for field in fields
                )
                rows = dict(zip(("features", "indices"), arrays, strict=False))
                yield rows | {"ids": batch["id"].to_numpy(zero_copy_only=False)}

    def _tokens(self, shard: str) -> Iterator[Rows]:
        with open_shard(self.location, self.manifest, shard) as file:
            for group in range(file.num_row_groups):
                yield from TokenRowGroup(file, group, self.column, self.shards[shard])
