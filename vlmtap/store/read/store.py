"""Reading a store: what `vlmtap.open` returns."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from vlmtap.errors import StoreError, UsageError
from vlmtap.store.backends.urls import SHORT_RETRY_SECONDS, open_location
from vlmtap.store.format.manifest import MANIFEST, Manifest, read_manifest
from vlmtap.store.format.schema import PLAIN_FIELDS, add_taps, decode, tap_fields
from vlmtap.store.read.added_rows import AddedShards, read_additions
from vlmtap.store.read.column_names import ColumnResolver
from vlmtap.store.read.matrices import RowOrder, read_fields, read_matrix
from vlmtap.store.read.row_cache import RowCache
from vlmtap.store.read.scan import ColumnScan
from vlmtap.store.read.shard_set import ShardSet
from vlmtap.types.record import Column, Failure, Record

if TYPE_CHECKING:
    import ray.data
    import torch

    from vlmtap.store.read.dataset import RowDataset
    from vlmtap.store.read.shuffle.dataset import ShuffledTokens

Names = str | Sequence[str]

logger = logging.getLogger(__name__)


class Store:
    """Records by id. The shards are listed once, when first needed; open it again to see later ones."""

    def __init__(
        self, url: str, manifest: Manifest, additions: Sequence[ShardSet] = (), partial: bool = False
    ) -> None:
        self.url = url
        self._rows = ShardSet(url, manifest, partial)
        self._additions = [AddedShards(added, self._rows) for added in additions]
        parts = [(column, one) for one in (self._rows, *self._additions) for column in one.manifest.columns]
        self._owners = {column.name: one for column, one in parts}
        self.columns: dict[str, Column] = {column.name: column for column, _ in parts}
        self.settings = manifest.settings
        self.architecture = manifest.architecture
        if additions:
            self.settings = manifest.settings | {"taps": {column.name: column.tap for column, _ in parts}}
        taken = {*PLAIN_FIELDS, *self.columns}
        self.meta_columns = [f"meta.{name}" if name in taken else name for name in manifest.meta_columns]
        self._picker = ColumnResolver(url, self.columns)

    def __len__(self) -> int:
        return len(self._rows)

    def ids(self) -> list[str]:
        """Every stored id, sorted."""
        return self._rows.ids()

    def __contains__(self, row_id: object) -> bool:
        return isinstance(row_id, str) and self._rows.ask_index(lambda index: index.find(row_id)) is not None

    def __getitem__(self, row_id: str) -> Record:
        if not isinstance(row_id, str):
            raise TypeError(f"ids are strings, not {type(row_id).__name__}; store.ids() lists them")
        if (row := self._rows.row(row_id)) is None:
            raise KeyError(row_id)
        record = next(decode(row, self._rows.manifest))
        for addition in self._additions:
            _extend(record, addition.row(row_id), addition.manifest)
        return record

    def __iter__(self) -> Iterator[Record]:
        """Every record, shard by shard, holding one row group at a time, and some of any added taps'."""
        self._warn_if_incomplete(self.columns.values())
        caches = [RowCache(one.listed, one.manifest, one.shard_by_id()) for one in self._additions]
        for table in self._rows.groups():
            for record in decode(table, self._rows.manifest):
                for cache in caches:
                    _extend(record, cache.get(record.id), cache.manifest)
                yield record

    def _warn_if_incomplete(self, columns: Iterable[Column]) -> None:
        for owner, name in {self._owners[column.name]: column.name for column in columns}.items():
            if owner is not self._rows and (lacking := len(self) - len(owner)) > 0:
                message = "%s of %s rows in %s lack the added tap %s; run its --add-taps job again"
                logger.warning(message, f"{lacking:,}", f"{len(self):,}", self.url, name)

    def _pick(self, names: Names, one_row: bool | None = None) -> list[Column]:
        self._warn_if_incomplete(columns := self._picker.several(names, one_row))
        return columns

    def matrix(
        self, column: Names | None = None, ids: Iterable[str] | None = None, *, indices: bool = False
    ) -> "tuple[list[str], torch.Tensor]":
        """A `[width]` tap's ids and `[ids, width]` values, or for a top-k tap their `indices`.

        A range of blocks, or a list of columns, gives `[ids, columns, width]`. The rows follow `ids`.
        By default they are sorted by id, less any where the tap selected nothing.
        """
        import torch

        if column is None:
            column = self._picker.one(None, one_row=True).name
        columns, order = self._pick(column, one_row=True), RowOrder.of(self._rows, ids)
        values, present = read_matrix(self._owners, columns, order, indices)
        kept = order.keeping(present, str(column))
        values = values[:, 0] if isinstance(column, str) and column in self.columns else values
        return kept, torch.from_numpy(values if present.all() else values[present])

    def table(self, columns: Names | None = None, ids: Iterable[str] | None = None) -> pa.Table:
        """`id`, the corpus's own columns, and `columns`: by default every `[width]` tap.

        The rows follow `ids`, or are sorted by id. A corpus column whose name is taken is `meta.NAME`.
        """
        if columns is None:
            columns = [name for name, column in self.columns.items() if column.one_row]
        return self._table([columns] if isinstance(columns, str) else columns, RowOrder.of(self._rows, ids))

    def _table(self, names: Sequence[str], order: RowOrder) -> pa.Table:
        labels, plain = self.meta_columns, [name for name in PLAIN_FIELDS if name in names and name != "id"]
        taps = self._pick([x for x in names if x not in {*PLAIN_FIELDS, *labels}], one_row=True)
        tap_names = {field.name: self._owners[column.name] for column in taps for field in tap_fields(column)}
        sources = dict.fromkeys(["meta"] * bool(labels) + plain, self._rows) | tap_names
        found: dict[str, pa.ChunkedArray] = {}
        for shards in dict.fromkeys(sources.values()):
            table = read_fields(shards, [name for name in sources if sources[name] is shards], order)
            found |= dict(zip(table.column_names, table.columns, strict=True))
        own = dict(zip(labels, found.pop("meta").flatten(), strict=True)) if labels else {}
        return pa.table({"id": pa.array(order.ids, pa.string()), **own, **found})

    def dataset(
        self, columns: Names | None = None, meta: Names = (), ids: Iterable[str] | None = None
    ) -> "RowDataset":
        """A map-style torch Dataset of dicts: `id`, a tensor for each of `columns`, and the labels in `meta`.

        The items follow `ids`. By default they are sorted by id, less any where a `[width]` tap is null.
        """
        from vlmtap.store.read.dataset import RowDataset

        if columns is None:
            columns = self._picker.one(None).name
        taps = {name: self._pick(name) for name in ([columns] if isinstance(columns, str) else columns)}
        labels, known = [meta] if isinstance(meta, str) else list(meta), self.meta_columns
        for name in labels:
            if name not in known or name in taps:
                choices = ", ".join(label for label in known if label not in taps) or "none"
                raise UsageError(
                    f"{self.url} has no corpus column {name!r} beside the taps; it has {choices}"
                )
        order = RowOrder.of(self._rows, ids)
        return RowDataset(self._owners, taps, self._table([], order).select(["id", *labels]), order)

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
        from vlmtap.store.read.shuffle.dataset import ShuffledTokens, find_rank

        scan = scan_column(self, column, one_row=False)
        rank, world_size = find_rank(rank, world_size)
        if world_size > 1 and any(one.is_changing() for one in {self._rows, self._owners[scan.column.name]}):
            raise UsageError(
                f"a job is writing to {self.url}, so the ranks would not find the same rows; "
                "let it finish, or stop it"
            )
        return ShuffledTokens(scan, batch_size, seed, buffer_bytes, rank, world_size)

    def errors(self) -> list[Failure]:
        """The rows that failed and are not stored, or lack added taps, each with its newest cause, by id."""
        failures = [Failure(**row) for row in self._rows.failures()]
        for one in self._additions:
            adding = f"while adding {one.manifest.columns[0].name}"
            failures += [
                Failure(row["id"], row["stage"], f"{adding}: {row['cause']}") for row in one.failures()
            ]
        return sorted(failures, key=lambda failure: failure.id)

    def to_ray(self, columns: Sequence[str] | None = None) -> "ray.data.Dataset":
        """The Parquet rows as a Ray Dataset. With `columns`, only `id` and those are fetched."""
        from vlmtap.store.read.ray_dataset import to_ray

        self._warn_if_incomplete(x for x in self.columns.values() if columns is None or x.name in columns)
        return to_ray(self._rows, self._additions, columns)

    def summary(self) -> dict[str, Any]:
        """What `vlmtap inspect` shows, as plain JSON values."""
        if not self._rows.partial:  # A store that has lost rows is the one that most needs inspecting.
            return Store(self.url, self._rows.manifest, self._additions, partial=True).summary()
        return self._rows.summary() | {
            "columns": [asdict(column) for column in self.columns.values()],
            "meta": self._rows.manifest.meta_columns,
            "settings": self.settings,
            "versions": self._rows.manifest.versions,
            "added": [
                one.summary() | {"columns": [column.name for column in one.manifest.columns]}
                for one in self._additions
            ],
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.url, self._rows.manifest, self._additions, self._rows.partial)

    def __repr__(self) -> str:
        return f"<vlmtap store {self.url}: {', '.join(self.columns)}>"


def _extend(record: Record, row: pa.Table | None, manifest: Manifest) -> None:
    """Until its job ends, an added row may yet be one that was made from other tokens."""
    if row is None or row["prompt_token_ids"][0].as_py() != record.prompt_token_ids:
        return
    if row["output_token_ids"][0].as_py() in ([], record.output_token_ids):
        add_taps(record, row, 0, manifest.columns)


def require_complete(store: Store, columns: Iterable[Column]) -> None:
    """Refuses to export columns that may lack rows, since the exported file would not show it."""
    partial = "or give --partial to export the rows that it has"
    len(store)  # This raises if a shard is missing, which is a likelier cause than those below.
    # The service adds a row at a time, and has no end to reach.
    if store.settings.get("written_by") != "service" and not store._rows.is_finished():
        raise UsageError(
            f"the job that writes {store.url} is still running, or stopped early; "
            f"let it finish or run it again, {partial}"
        )
    for owner, name in {store._owners[column.name]: column.name for column in columns}.items():
        if owner is not store._rows and not owner.is_finished():
            raise UsageError(
                f"{store.url} does not have the added tap {name} for all of its rows yet; "
                f"run its --add-taps job again, {partial}"
            )


def count_failed(store: Store) -> int:
    """How many of the corpus's rows failed and are not stored."""
    return store._rows.summary()["failed"]


def scan_column(store: Store, name: str | None, one_row: bool | None = None) -> ColumnScan:
    """The named column, or else the only one. `one_row` says which shape it must have."""
    column = store._picker.one(name, one_row)
    store._warn_if_incomplete([column])
    return store._owners[column.name].scan(column)


def open_store(url: str | os.PathLike[str], *, partial: bool = False) -> Store:
    """Open the output of a job, finished or not, in a folder or at `s3://bucket/prefix`.

    If a shard has gone missing, reading raises a StoreError. With `partial`, it gives the rows that are left.
    """
    location = open_location(url, SHORT_RETRY_SECONDS)
    try:
        manifest = read_manifest(location)
        additions = read_additions(location.url, manifest) if manifest else []
    except StoreError as error:
        raise UsageError(str(error)) from None
    if manifest is None:
        raise UsageError(f"{location.url} is not a vlmtap store: it has no {MANIFEST}")
    return Store(location.url, manifest, additions, partial)
