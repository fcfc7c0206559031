"""A store's Parquet rows as a Ray Dataset."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
import ray.data

from vlmtap.errors import UsageError
from vlmtap.store.backends.base import Location
from vlmtap.store.format.manifest import Manifest
from vlmtap.store.format.schema import shard_schema, tap_fields, unpacked
from vlmtap.store.format.shards import read_row_groups, read_shard_ids
from vlmtap.store.read.row_cache import RowCache
from vlmtap.store.read.shard_set import ShardSet

_JOINED_BYTES = 32 << 20


@dataclass(frozen=True)
class _Added:
    """Where to find the added taps for the rows of one of the store's shards."""

    location: Location
    manifest: Manifest
    fields: pa.Schema
    shards: Mapping[str, Collection[str]]
    """The added shards that hold those rows, each with the ids to skip in it."""

    def cache(self) -> RowCache:
        shard_by_id = {
            row_id: name
            for name, skip in self.shards.items()
            for row_id in read_shard_ids(self.location.url, name).to_pylist()
            if row_id not in skip
        }
        # Checking a tap needs its positions, so all of its fields are read.
        own = [tap_fields(column) for column in self.manifest.columns]
        names = [field.name for tap in own if any(f.name in self.fields.names for f in tap) for field in tap]
        return RowCache(self.location, self.manifest, shard_by_id, names)


@dataclass(frozen=True)
class _Shard:
    location: Location
    manifest: Manifest
    name: str
    skip: Collection[str]
    fields: list[str]
    added: list[_Added]

    def tables(self) -> Iterator[pa.Table]:
        groups = read_row_groups(self.location, self.manifest, self.name, self.skip, self.fields)
        for added in self.added:
            groups = _joined(groups, added.cache(), added.fields)
        return groups


def to_ray(rows: ShardSet, additions: Sequence[ShardSet], columns: Sequence[str] | None) -> ray.data.Dataset:
    own = shard_schema(rows.manifest)
    added = [[field for tap in one.manifest.columns for field in tap_fields(tap)] for one in additions]
    schema = pa.schema([*own, *(field for fields in added for field in fields)])
    wanted = list(dict.fromkeys(["id", *(schema.names if columns is None else columns)]))
    if unknown := [name for name in wanted if name not in schema.names]:
        raise UsageError(f"{rows.url} has no column {unknown[0]!r}; it has {', '.join(schema.names)}")
    taps = [tap for one in (rows, *additions) for tap in one.manifest.columns]
    if not rows.shards:
        return ray.data.from_arrow(unpacked(schema.empty_table().select(wanted), taps))

    own_fields = [name for name in wanted if name in own.names]
    shards = {
        name: _Shard(_pinned(rows, [name]), rows.manifest, name, skip, own_fields, [])
        for name, skip in rows.shards.items()
    }
    for addition, fields in zip(additions, added, strict=True):
        if chosen := pa.schema(field for field in fields if field.name in wanted):
            overlaps = _overlaps(rows, addition)
            for name, shard in shards.items():
                location = _pinned(addition, overlaps[name])
                shard.added.append(_Added(location, addition.manifest, chosen, overlaps[name]))

    def read(batch: dict[str, Sequence[_Shard]]) -> Iterator[pa.Table]:
        for shard in batch["item"]:
            yield from (unpacked(table.select(wanted), taps) for table in shard.tables())

    return ray.data.from_items(list(shards.values())).map_batches(read, batch_size=None)


def _pinned(rows: ShardSet, names: Iterable[str]) -> Location:
    """Return the location pinned to only these shards' versions, since each Ray task gets a copy."""
    return rows.listed.pinned({name: rows.versions[name] for name in names})


def _overlaps(rows: ShardSet, addition: ShardSet) -> defaultdict[str, dict[str, Collection[str]]]:
    overlaps: defaultdict[str, dict[str, Collection[str]]] = defaultdict(dict)
    own, shards = rows.shard_by_id(), addition.shards
    for row_id, name in addition.shard_by_id(own).items():
        overlaps[own[row_id]][name] = shards[name]
    return overlaps


def _joined(groups: Iterator[pa.Table], cache: RowCache, fields: pa.Schema) -> Iterator[pa.Table]:
    """Append the added fields to each row, with nulls if the row lacks them."""
    nulls = pa.Table.from_pylist([{}], fields)
    for group in groups:
        found: list[pa.Table] = []
        size = 0
        for end, row_id in enumerate(group["id"].to_pylist(), 1):
            row = cache.get(row_id)
            # A copy, since a slice would keep its whole row group alive.
            found.append(nulls if row is None else row.select(fields.names).take([0]).cast(fields))
            size += found[-1].nbytes
            if size >= _JOINED_BYTES or end == len(group):
                own, added = group[end - len(found) : end], pa.concat_tables(found).combine_chunks()
                yield pa.table([*own.columns, *added.columns], schema=pa.schema([*own.schema, *fields]))
                found, size = [], 0
