"""`ShardSet`: a reader's view of the shards of a store, or of one set of added taps."""

import logging
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

import pyarrow as pa

from vlmtap.errors import StoreError
from vlmtap.store.backends.base import Location
from vlmtap.store.backends.urls import open_location
from vlmtap.store.format.failures import ERRORS, is_reconciled, read_failures
from vlmtap.store.format.index import DamagedIndexError, Index, StoreContents, find_contents, read_index
from vlmtap.store.format.lease import is_being_written
from vlmtap.store.format.manifest import Manifest
from vlmtap.store.format.parquet import list_parquet
from vlmtap.store.format.scratch import read_each
from vlmtap.store.format.shards import read_row, read_row_groups
from vlmtap.store.read.scan import ColumnScan
from vlmtap.types.record import Column

Answer = TypeVar("Answer")

logger = logging.getLogger(__name__)


class ShardSet:
    """The shards of one manifest, with each id counted once. They are listed once, when first needed.

    Reading a shard that a job has replaced since then raises StoreError, because its rows may have changed.
    Rows that the index lists but no shard holds also raise it, unless `partial` is set.
    """

    def __init__(self, url: str, manifest: Manifest, partial: bool = False) -> None:
        self.url, self.manifest, self.partial = url, manifest, partial
        self._location = open_location(url)

    @cached_property
    def _stored_index(self) -> Index | None:
        return read_index(self._location)

    @cached_property
    def _found(self) -> StoreContents:
        return find_contents(self._location, self.manifest, self._stored_index)

    @cached_property
    def contents(self) -> StoreContents:
        if self._found.lost:
            loss = f"{self._found.describe_loss(self.url)}; run the job again to redo them"
            if not self.partial:
                raise StoreError(
                    f"{loss}, or read the rows that are left with vlmtap.open(..., partial=True) "
                    "or `vlmtap export --partial`"
                )
            logger.warning("%s", loss)
        return self._found

    @cached_property
    def listed(self) -> Location:
        """The location, pinned to the versions of the shards that were listed."""
        return self._location.pinned(self.versions)

    @cached_property
    def versions(self) -> dict[str, str]:
        return {shard.name: shard.version for shard in self.contents.shards}

    @property
    def shards(self) -> dict[str, Collection[str]]:
        """Each shard's name, with the ids to skip in it."""
        return {shard.name: self.contents.duplicates.get(shard.name, ()) for shard in self.contents.shards}

    @property
    def is_indexed(self) -> bool:
        """Whether the index that the last finished job wrote still describes the shards."""
        return self.contents.index is self._stored_index

    def is_finished(self) -> bool:
        """Whether the last job that wrote here ran to its end."""
        return is_reconciled(list_parquet(self._location, ERRORS), self._found.index)

    def is_changing(self) -> bool:
        """Whether a job is storing rows here now. One that only adds taps leaves these shards as they are."""
        return is_being_written(self._location) and not self.is_finished()

    def ask_index(self, question: Callable[[Index], Answer]) -> Answer:
        """Call `question` with the index, and rebuild the index if it turns out to be damaged.

        The index is read lazily, so any call may be the first to find the damage.
        """
        try:
            return question(self.contents.index)
        except DamagedIndexError:
            self.contents = find_contents(self._location, self.manifest, None)
            return question(self.contents.index)

    def __len__(self) -> int:
        return len(self.contents.index)

    def ids(self) -> list[str]:
        return self.ask_index(
            lambda index: [row_id for table in index.tables(["id"]) for row_id in table["id"].to_pylist()]
        )

    def shard_by_id(self, only: Container[str] | None = None) -> dict[str, str]:
        def read(index: Index) -> dict[str, str]:
            names, found = {name: name for name in self.shards}, dict[str, str]()  # one copy of each name
            for table in index.tables(["id", "shard"]):
                rows = zip(table["id"].to_pylist(), table["shard"].to_pylist(), strict=True)
                found |= {row_id: names[name] for row_id, name in rows if only is None or row_id in only}
            return found

        return self.ask_index(read)

    def row(self, row_id: str) -> pa.Table | None:
        """Return the row with this id as it is stored now, or None."""
        # The stored index usually answers, and then the shards need not even be listed.
        with suppress(DamagedIndexError):
            name = None if self._stored_index is None else self._stored_index.find(row_id)
            if name is not None and (row := self._read_row(name, row_id)):
                return row
        if (name := self.ask_index(lambda index: index.find(row_id))) is None:
            return None
        if (row := self._read_row(name, row_id)) is None:
            raise self._location.changed(name)
        return row

    def _read_row(self, name: str, row_id: str) -> pa.Table | None:
        return read_row(self._location, self.manifest, name, row_id) if self._location.exists(name) else None

    def groups(self) -> Iterator[pa.Table]:
        for name, skip in self.shards.items():
            yield from read_row_groups(self.listed, self.manifest, name, skip)

    def map_groups(
        self, use: Callable[[pa.Table], Answer], fields: Sequence[str], only: Container[str] | None
    ) -> list[Answer]:
        """Call `use` on each row group from several threads, and return the results.

        The tables have `id` and `fields`. With `only`, groups that have none of those ids are skipped.
        """
        location, shards = self.listed, self.shards

        def read(name: str) -> list[Answer]:
            groups = read_row_groups(location, self.manifest, name, shards[name], ["id", *fields], only)
            return list(map(use, groups))

        names = shards if only is None else set(self.shard_by_id(only).values())
        return [answer for answers in read_each(read, names) for answer in answers]

    def scan(self, column: Column) -> ColumnScan:
        return ColumnScan(self.listed, self.manifest, column, self.shards)

    def failures(self) -> list[dict[str, str]]:
        tables = self.ask_index(lambda index: list(read_failures(self._location, index)))
        return [row for table in tables for row in table.to_pylist()]

    def summary(self) -> dict[str, Any]:
        return self.ask_index(self._summarise)

    def _summarise(self, index: Index) -> dict[str, Any]:
        shards = self.contents.shards
        failed, examples = 0, list[dict[str, str]]()
        for table in read_failures(self._location, index):
            failed += len(table)
            examples += table.slice(0, 5 - len(examples)).to_pylist()
        return {
            "url": self.url,
            "rows": len(index),
            "failed": failed,
            "shards": len(shards),
            "bytes": sum(shard.size for shard in shards),
            "reconciled": self.is_finished(),
            "first_errors": examples,
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardSet, (self.url, self.manifest, self.partial)
