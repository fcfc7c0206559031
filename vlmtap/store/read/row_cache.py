"""A cache for reading many rows by id, when neighbouring rows tend to be read together."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
from cachetools import LRUCache

from vlmtap.store.backends.base import Location
from vlmtap.store.format.manifest import Manifest
from vlmtap.store.format.shards import checked_rows, group_by_id, open_shard

_CACHED_BYTES = 128 << 20
_CACHED_IDS = 1 << 20


class RowCache:
    """Reads rows by id, and keeps the most recently used row groups in memory."""

    def __init__(
        self,
        location: Location,
        manifest: Manifest,
        shard_by_id: Mapping[str, str],
        fields: Sequence[str] | None = None,
    ) -> None:
        self._arguments = location, manifest, shard_by_id, fields
        self._location, self.manifest, self._shard_by_id = location, manifest, shard_by_id
        self._fields = None if fields is None else ["id", *fields]
        self._groups_by_id: LRUCache[str, dict[str, int]] = LRUCache(
            _CACHED_IDS, lambda ids: min(len(ids), _CACHED_IDS)
        )
        self._groups: LRUCache[tuple[str, int], tuple[dict[str, int], pa.Table]] = LRUCache(
            _CACHED_BYTES, lambda group: min(group[1].get_total_buffer_size(), _CACHED_BYTES)
        )

    def get(self, row_id: str) -> pa.Table | None:
        if (name := self._shard_by_id.get(row_id)) is None:
            return None
        group = self._groups_by_id.get(name, {}).get(row_id, -1)
        rows, table = self._groups.get((name, group)) or self._read(name, row_id)
        return table.slice(rows[row_id], 1)

    def _read(self, name: str, row_id: str) -> tuple[dict[str, int], pa.Table]:
        with open_shard(self._location, self.manifest, name) as shard:
            if name not in self._groups_by_id:
                self._groups_by_id[name] = group_by_id(shard)
            group = self._groups_by_id[name].get(row_id)
            if group is not None and group < shard.num_row_groups:
                table = checked_rows(shard.read_group(group, self._fields), self.manifest)
                rows = {own: row for row, own in enumerate(table["id"].to_pylist())}
                if row_id in rows:
                    self._groups[name, group] = rows, table
                    return rows, table
        raise self._location.changed(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return RowCache, self._arguments
