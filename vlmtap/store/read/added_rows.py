"""Reads taps that were added with `--add-taps`, leaving out rows that match no row of the store."""

import zlib
from collections import defaultdict
from collections.abc import Collection, Container, Iterator
from functools import cached_property
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

import pyarrow as pa

from vlmtap.store.backends.urls import open_location
from vlmtap.store.format.index import Index
from vlmtap.store.format.manifest import Manifest, read_manifest
from vlmtap.store.format.scratch import open_scratch, read_each
from vlmtap.store.format.shards import read_row_groups
from vlmtap.store.read.shard_set import ShardSet

ADDED = "_added/"
_IDS = pa.schema({"id": pa.string(), "shard": pa.string()})
_TOKENS = pa.schema([*_IDS, ("prompt", pa.int64()), ("output", pa.int64())])


class TokenMismatch(NamedTuple):
    """An added row that was computed from other tokens than the store's row with that id."""

    id: str
    shard: str
    same_prompt: bool


class AddedShards(ShardSet):
    """The shards of one set of added taps, without the rows that match no row of `store`."""

    def __init__(self, added: ShardSet, store: ShardSet) -> None:
        super().__init__(added.url, added.manifest, store.partial)
        self._store = store

    @cached_property
    def _unmatched(self) -> dict[str, str]:
        """The added ids to leave out, each with its shard."""
        unmatched = self.ask_index(lambda own: self._store.ask_index(lambda store: _absent(own, store)))
        if not self.is_indexed:  # a job removes such rows before it writes the index
            unmatched |= {row.id: row.shard for row in token_mismatches(self._every_row, self._store)}
        return unmatched

    @property
    def _every_row(self) -> ShardSet:
        rows = ShardSet(self.url, self.manifest)
        rows.contents = self.contents
        return rows

    @property
    def shards(self) -> dict[str, Collection[str]]:
        unmatched = defaultdict[str, set[str]](set)
        for row_id, name in self._unmatched.items():
            unmatched[name].add(row_id)
        return {name: {*skip, *unmatched[name]} for name, skip in super().shards.items()}

    def __len__(self) -> int:
        return super().__len__() - len(self._unmatched)

    def ids(self) -> list[str]:
        return [row_id for row_id in super().ids() if row_id not in self._unmatched]

    def shard_by_id(self, only: Container[str] | None = None) -> dict[str, str]:
        found = super().shard_by_id(only)
        for row_id in self._unmatched:
            found.pop(row_id, None)
        return found

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"rows": len(self)}

    def is_finished(self) -> bool:
        """Whether its job has ended, and every row of the store either has the taps or failed to get them."""
        if not super().is_finished():
            return False
        failed = {row["id"] for row in self.failures()}
        return len(self) + len(self._store.shard_by_id(failed) if failed else ()) >= len(self._store)


def _absent(added: Index, store: Index) -> dict[str, str]:
    """The shard of each added id that the store does not have."""
    # Both are sorted, so the usual case of equal ids needs no join.
    if all(own == other for own, other in zip_longest(added.tables(["id"]), store.tables(["id"]))):
        return {}
    with open_scratch() as scratch:
        scratch.load("added", _IDS, added.tables(_IDS.names))
        scratch.load("stored", _IDS.remove(1), store.tables(["id"]))
        tables = scratch.query("FROM added ANTI JOIN stored USING (id)")
        return {row["id"]: row["shard"] for table in tables for row in table.to_pylist()}


def token_mismatches(added: ShardSet, store: ShardSet) -> list[TokenMismatch]:
    """Find the added rows whose token ids differ from the store's.

    An added row with no output tokens matches any output, since its taps needed no generation.
    """
    with open_scratch() as scratch:
        scratch.load("added", _TOKENS, _token_checksums(added))
        scratch.load("stored", _TOKENS, _token_checksums(store))
        tables = scratch.query(
            "SELECT id, added.shard, added.prompt = stored.prompt AS same_prompt "
            "FROM added JOIN stored USING (id) "
            "WHERE added.prompt != stored.prompt OR added.output NOT IN (0, stored.output)"
        )
        return [TokenMismatch(**row) for table in tables for row in table.to_pylist()]


def _token_checksums(rows: ShardSet) -> Iterator[pa.Table]:
    """Yield checksums of each row's prompt and output token ids. An empty list has the checksum 0."""
    location, shards = rows.listed, rows.shards
    fields = ["id", "prompt_token_ids", "output_token_ids"]

    def read(name: str) -> pa.Table:
        tables = [_TOKENS.empty_table()]
        for group in read_row_groups(location, rows.manifest, name, shards[name], fields):
            sums = [_checksums(group[field].combine_chunks()) for field in fields[1:]]
            tables.append(pa.table([group["id"], pa.repeat(name, len(group)), *sums], schema=_TOKENS))
        return pa.concat_tables(tables)

    return read_each(read, shards)


def _checksums(lists: pa.ListArray) -> list[int]:
    values = lists.values.to_numpy()
    return [zlib.crc32(values[first:end]) for first, end in pairwise(lists.offsets.to_pylist())]


def read_additions(url: str, manifest: Manifest) -> list[ShardSet]:
    """Return the shards of each set of added taps. A user drops a set by deleting its folder."""
    urls = (f"{url}/{ADDED}{name}" for name in manifest.added)
    return [ShardSet(url, own) for url in urls if (own := read_manifest(open_location(url)))]
