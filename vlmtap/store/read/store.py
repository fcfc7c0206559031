"""`Store`, the reader that `vlmtap.open` returns."""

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
    from vlmtap.store.read.top_examples import Examples

Names = str | Sequence[str]

logger = logging.getLogger(__name__)


class Store:
    """Reads the features that a job has stored. Get one from `vlmtap.open`.

    `store[id]` returns one `Record`, and iterating yields every record. `len(store)` and `id in store` work
    too. For training, use `matrix`, `table`, `dataset` or `shuffled`.

    The shards are listed once, when they are first needed. Open the store again to see rows that a job has
    written since then.
    """

    def __init__(
        self, url: str, manifest: Manifest, additions: Sequence[ShardSet] = (), partial: bool = False
    ) -> None:
        self.url = url
        """The store's absolute path or S3 URL."""
        self._rows = ShardSet(url, manifest, partial)
        self._additions = [AddedShards(added, self._rows) for added in additions]
        parts = [(column, one) for one in (self._rows, *self._additions) for column in one.manifest.columns]
        self._owners = {column.name: one for column, one in parts}
        self.columns: dict[str, Column] = {column.name: column for column, _ in parts}
        """The `Column` of each tap, by name, including taps that were added later."""
        self.settings = manifest.settings
        """The settings that made the store, such as the model, the prompt and the taps."""
        self.architecture = manifest.architecture
        """Facts about the model, such as `decoder_blocks`, or None if the store has none."""
        if additions:
            self.settings = manifest.settings | {"taps": {column.name: column.tap for column, _ in parts}}
        taken = {*PLAIN_FIELDS, *self.columns}
        self.meta_columns = [f"meta.{name}" if name in taken else name for name in manifest.meta_columns]
        """The names of the corpus's own columns, such as labels, as `table` returns them."""
        self._resolver = ColumnResolver(url, self.columns)

    def __len__(self) -> int:
        return len(self._rows)

    def ids(self) -> list[str]:
        """Return every stored id, sorted."""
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
        """Yield every record, shard by shard. Only a few row groups are in memory at a time."""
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
        self._warn_if_incomplete(columns := self._resolver.several(names, one_row))
        return columns

    def matrix(
        self, column: Names | None = None, ids: Iterable[str] | None = None, *, indices: bool = False
    ) -> "tuple[list[str], torch.Tensor]":
        """Load a `[width]` tap, such as a pooled one, into one tensor.

        ```python
        ids, features = store.matrix("pooled")
        ```

        Args:
            column: A column's name, a list of names, or the name of a range of blocks, such as `h` for
                the tap `h=layer.*:last`. It can be left out if the store has only one `[width]` column.
            ids: The rows to read, in this order. Each must have a value. By default all rows are read,
                sorted by id, except those with no value. For example, a text-only row has no `image`
                tokens.
            indices: For a top-k tap, return the int32 indices in place of the values.

        Returns:
            The ids, and a float32 tensor of shape `[ids, width]`. For a list or a range of blocks, the
                shape is `[ids, columns, width]`.
        """
        import torch

        if column is None:
            column = self._resolver.one(None, one_row=True).name
        columns, order = self._pick(column, one_row=True), RowOrder.of(self._rows, ids)
        values, present = read_matrix(self._owners, columns, order, indices)
        kept = order.keeping(present, str(column))
        values = values[:, 0] if isinstance(column, str) and column in self.columns else values
        return kept, torch.from_numpy(values if present.all() else values[present])

    def table(self, columns: Names | None = None, ids: Iterable[str] | None = None) -> pa.Table:
        """Load the ids, the corpus's own columns and `[width]` taps into an Arrow table.

        A corpus column that has the name of a tap or a built-in field is called `meta.NAME`.

        Args:
            columns: The taps to include, and any of `prompt_token_ids`, `output_token_ids` and
                `output_text`. The default is every `[width]` tap.
            ids: The rows to read, in this order. The default is all rows, sorted by id.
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
        """Return a map-style torch Dataset with one item for each id.

        An item is a dict with `id`, a tensor for each name in `columns`, and the labels in `meta`. `[width]`
        taps are loaded into memory, and `[rows, width]` taps are read on demand.

        Args:
            columns: The taps to include. It can be left out if the store has only one column.
            meta: The corpus's own columns to include, such as `"label"`.
            ids: The items, in this order. The default is all rows, sorted by id, except those in which
                a `[width]` tap has no value.
        """
        from vlmtap.store.read.dataset import RowDataset

        if columns is None:
            columns = self._resolver.one(None).name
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
        """Return a torch IterableDataset of a `[rows, width]` tap's token rows, in shuffled batches.

        A batch is a dict with `features` of shape `[batch_size, width]`, and `ids`, `positions` and
        `is_image` of shape `[batch_size]`. The last batches may be smaller. The rows are already batched, so
        give a DataLoader `batch_size=None`. Call `set_epoch` on the result for a new order.

        Args:
            column: The tap's column. It can be left out if the store has only one of that shape.
            batch_size: The number of token rows in a batch.
            seed: The seed of the order. Give every rank the same one.
            buffer_bytes: The size of the shuffle buffer. Each DataLoader worker has its own.
            rank: This process's rank in distributed training. The default is torch.distributed's.
            world_size: The number of ranks. Give it together with `rank`, or give neither.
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

    def top_examples(
        self, column: str | None = None, *, latents: Iterable[int] | None = None, k: int = 16
    ) -> "dict[int, Examples]":
        """Return, for each latent, the `k` ids in which it is strongest, in one pass over the store.

        Each latent's result has `ids`, `positions` and `values`, with the strongest first. An id comes once,
        with the position of its largest value. A value of exactly zero is never an example.

        Args:
            column: The tap's column. It can be left out if the store has only one.
            latents: Indices into the tap's width or, for a top-k tap, into the width that it chose from. The
                default is every latent that has an example.
            k: The number of examples for each latent.
        """
        from vlmtap.store.read.top_examples import TopExamples

        scan = scan_column(self, column)
        top = TopExamples(scan.column, latents, k)
        for rows in scan:
            top.add(rows)
        return top.result()

    def errors(self) -> list[Failure]:
        """Return the rows that failed, sorted by id, each with its newest cause.

        These are the rows that are not stored, and those for which adding a tap failed.
        """
        failures = [Failure(**row) for row in self._rows.failures()]
        for one in self._additions:
            adding = f"while adding {one.manifest.columns[0].name}"
            failures += [
                Failure(row["id"], row["stage"], f"{adding}: {row['cause']}") for row in one.failures()
            ]
        return sorted(failures, key=lambda failure: failure.id)

    def to_ray(self, columns: Sequence[str] | None = None) -> "ray.data.Dataset":
        """Return the store's Parquet rows as a Ray Dataset.

        Args:
            columns: The Parquet columns to fetch beside `id`. The default is all of them.
        """
        from vlmtap.store.read.ray_dataset import to_ray

        self._warn_if_incomplete(x for x in self.columns.values() if columns is None or x.name in columns)
        return to_ray(self._rows, self._additions, columns)

    def summary(self) -> dict[str, Any]:
        """Return the counts, columns and settings that `vlmtap inspect` shows, as JSON values."""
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
    """Add the taps of an added row to `record`, if both were computed from the same tokens.

    A job that adds taps removes mismatched rows only when it ends.
    """
    if row is None or row["prompt_token_ids"][0].as_py() != record.prompt_token_ids:
        return
    if row["output_token_ids"][0].as_py() in ([], record.output_token_ids):
        add_taps(record, row, 0, manifest.columns)


def require_complete(store: Store, columns: Iterable[Column]) -> None:
    """Raise UsageError if these columns may lack rows, which an exported file would not show."""
    partial = "or give --partial to export the rows that it has"
    len(store)  # This raises if a shard is missing, which is a likelier cause than those below.
    # The service adds one row at a time, so its stores are never finished.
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
    """Return a scan of the named column, or of the only one. `one_row` requires a shape."""
    column = store._resolver.one(name, one_row)
    store._warn_if_incomplete([column])
    return store._owners[column.name].scan(column)


def open_store(url: str | os.PathLike[str], *, partial: bool = False) -> Store:
    """Open a store for reading. Its job need not have finished.

    ```python
    store = vlmtap.open("features/")
    ids, features = store.matrix()
    ```

    Args:
        url: The job's output: a folder or `s3://bucket/prefix`.
        partial: If a shard has gone missing, read the rows that are left. By default, reading then
            raises a `StoreError`.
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
