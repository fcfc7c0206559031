"""One tap's column as plain arrays, a piece at a time."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from vlmtap.record import Column
from vlmtap.store.shards import open_parquet, read_row_groups
from vlmtap.store.token_group import Rows, TokenGroup
from vlmtap.store.urls import open_location


@dataclass(frozen=True)
class Scan:
    """Yields each id's rows once, shard by shard. A request whose tap selected nothing has none."""

    url: str
    column: Column
    shards: Mapping[str, Collection[str]]
    """Each shard's name, and the ids in it that another shard's row overrides."""

    def __iter__(self) -> Iterator[Rows]:
        for shard in self.shards:
            yield from self._vectors(shard) if self.column.one_row else self._tokens(shard)

    def _vectors(self, shard: str) -> Iterator[Rows]:
        name = self.column.name
        for table in read_row_groups(open_location(self.url), shard, self.shards[shard], ["id", name]):
            for batch in table.drop_null().to_batches():
                features = batch[name].flatten().to_numpy().reshape(-1, self.column.width)
                yield {"features": features, "ids": batch["id"].to_numpy(zero_copy_only=False)}

    def _tokens(self, shard: str) -> Iterator[Rows]:
        with open_parquet(open_location(self.url), shard) as file:
            for group in range(file.num_row_groups):
                yield from TokenGroup(file, group, self.column, self.shards[shard])
