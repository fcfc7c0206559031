"""Reading a store: what `vlmtap.open` returns."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pyarrow as pa

from vlmtap.errors import StoreError, UsageError
from vlmtap.record import Column, Failure, Record
from vlmtap.store.failures import ERRORS, is_reconciled, read_failures
from vlmtap.store.index import INDEX, Contents, DamagedIndexError, Index, find_contents, read_index
from vlmtap.store.manifest import MANIFEST, Manifest, read_manifest
from vlmtap.store.parquet import list_parquet
from vlmtap.store.rows import decode, shard_schema
from vlmtap.store.scan import Scan
from vlmtap.store.shards import read_row, read_row_groups
from vlmtap.store.urls import HASTY_SECONDS, open_location

if TYPE_CHECKING:
    import ray.data
    import torch

    from vlmtap.store.shuffle.dataset import ShuffledTokens

Answer = TypeVar("Answer")

logger = logging.getLogger(__name__)


class Store:
    """Records by id. The shards are listed once, when first needed; open it again to see later ones."""

    def __init__(self, url: str, manifest: Manifest) -> None:
        self.url = url
        self.columns: dict[str, Column] = {column.name: column for column in manifest.columns}
        self.settings = manifest.settings
        self._manifest = manifest
        self._location = open_location(url)

    @cached_property
    def _stored_index(self) -> Index | None:
        return read_index(self._location)

    @cached_property
    def _found(self) -> Contents:
        return find_contents(self._location, self._manifest, self._stored_index)

    @cached_property
    def _contents(self) -> Contents:
        if self._found.lost:
            logger.warning("%s; run the job again to redo them", self._found.describe_loss(self.url))
        return self._found

    def _ask_index(self, question: Callable[[Index], Answer]) -> Answer:
        """The index is read only as far as it is needed, so any question may be the first to meet damage."""
        try:
            return question(self._contents.index)
        except DamagedIndexError:
            self._contents = find_contents(self._location, self._manifest, None)
            return question(self._contents.index)

    def __len__(self) -> int:
        return len(self._contents.index)

    def ids(self) -> list[str]:
        """Every stored id, sorted."""
        return self._ask_index(
            lambda index: [row_id for table in index.tables(["id"]) for row_id in table["id"].to_pylist()]
        )

    def __contains__(self, row_id: object) -> bool:
        return isinstance(row_id, str) and self._ask_index(lambda index: index.find(row_id)) is not None

    def __getitem__(self, row_id: str) -> Record:
        if not isinstance(row_id, str):
            raise TypeError(f"ids are strings, not {type(row_id).__name__}; store.ids() lists them")
        # The stored index usually answers, and then the shards need not even be listed.
        row = None
        with suppress(DamagedIndexError):
            row = self._read_row(self._stored_index, row_id)
        row = row or self._ask_index(lambda index: self._read_row(index, row_id))
        if row is None:
            raise KeyError(row_id)
        return next(decode(row, self._manifest))

    def _read_row(self, index: Index | None, row_id: str) -> pa.Table | None:
        name = None if index is None else index.find(row_id)
        if name is None or not self._location.exists(name):
            return None
        return read_row(self._location, self._manifest, name, row_id)

    def __iter__(self) -> Iterator[Record]:
        """Every record, shard by shard, holding one row group at a time."""
        shards, duplicates = self._contents.shards, self._contents.duplicates
        for name, _ in shards:
            for table in read_row_groups(self._location, self._manifest, name, duplicates.get(name, ())):
                yield from decode(table, self._manifest)

    def matrix(self, column: str | None = None, *, indices: bool = False) -> "tuple[list[str], torch.Tensor]":
        """A `[width]` tap's sorted ids and `[ids, width]` values, less any id where it selected nothing."""
        import torch

        scan = scan_column(self, column, one_row=True)
        if indices and not scan.column.has_indices:
            raise UsageError(f"{scan.column.tap} has no indices; those come with +topK")
        places = {row_id: place for place, row_id in enumerate(self.ids())}
        values = np.empty((len(places), scan.column.width), np.int32 if indices else np.float32)
        filled = np.zeros(len(places), bool)
        for rows in scan:
            chosen = [places[row_id] for row_id in rows["ids"]]
            values[chosen], filled[chosen] = rows["indices" if indices else "features"], True
        return list(compress(places, filled)), torch.from_numpy(values if filled.all() else values[filled])

    def shuffled(
        self,
        column: str | None = None,
        *,
        batch_size: int = 4096,
        seed: int = 0,
        buffer_bytes: int = 256 << 20,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> "ShuffledTokens":
        """A torch IterableDataset of a `[rows, width]` tap's rows, in shuffled batches.

        A batch is a dict of `features`, `ids`, `positions` and `is_image`; give a DataLoader
        `batch_size=None`. Each worker has a buffer of its own. The rank defaults to torch.distributed's.
        """
        from vlmtap.store.shuffle.dataset import ShuffledTokens

        scan = scan_column(self, column, one_row=False)
        return ShuffledTokens(scan, batch_size, seed, buffer_bytes, rank, world_size)

    def errors(self) -> list[Failure]:
        """The rows that failed and are not stored, each with its newest cause, sorted by id."""
        tables = self._ask_index(lambda index: list(read_failures(self._location, index)))
        return [Failure(**row) for table in tables for row in table.to_pylist()]

    def to_ray(self, columns: Sequence[str] | None = None) -> "ray.data.Dataset":
        """The Parquet rows as a Ray Dataset. With `columns`, only `id` and those are fetched."""
        import ray.data

        url, manifest, schema = self.url, self._manifest, shard_schema(self._manifest)
        wanted = list(dict.fromkeys(["id", *(schema.names if columns is None else columns)]))
        if unknown := [name for name in wanted if name not in schema.names]:
            raise UsageError(f"{url} has no column {unknown[0]!r}; it has {', '.join(schema.names)}")
        shards, duplicates = self._contents.shards, self._contents.duplicates
        if not shards:
            return ray.data.from_arrow(schema.empty_table().select(wanted))

        def read(batch: pa.Table) -> Iterator[pa.Table]:
            for shard in batch.to_pylist():
                skip = set(shard["skip"])
                yield from read_row_groups(open_location(url), manifest, shard["name"], skip, wanted)

        work = [{"name": name, "skip": list(duplicates.get(name, ()))} for name, _ in shards]
        return ray.data.from_items(work).map_batches(read, batch_size=None, batch_format="pyarrow")

    def summary(self) -> dict[str, Any]:
        """What `vlmtap inspect` shows, as plain JSON values."""
        return self._ask_index(self._summarise)

    def _summarise(self, index: Index) -> dict[str, Any]:
        shards = self._contents.shards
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
            "reconciled": is_reconciled(list_parquet(self._location, ERRORS), index),
            "columns": [asdict(column) for column in self.columns.values()],
            "meta": self._manifest.meta_columns,
            "settings": self.settings,
            "versions": self._manifest.versions,
            "first_errors": examples,
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.url, self._manifest)

    def __repr__(self) -> str:
        return f"<vlmtap store {self.url}: {', '.join(self.columns)}>"


def refuse_lost_rows(store: Store) -> None:
    """For a reader whose result outlives a warning."""
    if store._found.lost:
        raise StoreError(
            f"{store._found.describe_loss(store.url)}; "
            f"run the job again to redo them, or delete {INDEX} to do without them"
        )


def scan_column(store: Store, name: str | None, one_row: bool | None = None) -> Scan:
    """The named column, or else the only one. `one_row` says which shape it must have."""
    shape = {None: "", True: "[width] ", False: "[rows, width] "}[one_row]
    fitting = [column.name for column in store.columns.values() if one_row in (None, column.one_row)]
    if not fitting:
        example = "final:last or layer.8:image:mean" if one_row else "layer.8:all"
        raise UsageError(f"{store.url} has no {shape}column; extract a tap such as {example}")
    if name is None and len(fitting) == 1:
        name = fitting[0]
    if name not in fitting:
        problem = f"several {shape}columns" if name is None else f"no {shape}column {name!r}"
        raise UsageError(f"{store.url} has {problem}; name one of {', '.join(fitting)}")
    contents = store._contents
    shards = {shard.name: contents.duplicates.get(shard.name, ()) for shard in contents.shards}
    return Scan(store.url, store._manifest, store.columns[name], shards)


def open_store(url: str | os.PathLike[str]) -> Store:
    """Open the output of a job, finished or not, in a folder or at `s3://bucket/prefix`."""
    location = open_location(url, HASTY_SECONDS)
    try:
        manifest = read_manifest(location)
    except StoreError as error:
        raise UsageError(str(error)) from None
    if manifest is None:
        raise UsageError(f"{location.url} is not a vlmtap store: it has no {MANIFEST}")
    return Store(location.url, manifest)
