"""Reads whole columns into memory, with their rows in a given order."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vlmtap.errors import UsageError
from vlmtap.store.format.schema import shard_schema, unpacked
from vlmtap.store.read.shard_set import ShardSet
from vlmtap.types.record import Column


@dataclass(frozen=True)
class RowOrder:
    """The ids to read, in order. An id may occur more than once."""

    ids: list[str]
    chosen: bool
    """Whether the user gave the ids. They may have labels in this order, so no row may be dropped."""

    @classmethod
    def of(cls, shards: ShardSet, ids: Iterable[str] | None) -> "RowOrder":
        if ids is None:
            return cls(shards.ids(), chosen=False)
        if isinstance(ids, str):
            raise UsageError(f"ids is a list of ids, such as [{ids!r}]")
        listed = ids.to_pylist() if isinstance(ids, pa.Array | pa.ChunkedArray) else list(ids)
        for odd in (row_id for row_id in listed if not isinstance(row_id, str)):
            raise UsageError(f"ids are strings, not {type(odd).__name__}; store.ids() lists them")
        stored = shards.shard_by_id(set(listed))
        for unknown in (row_id for row_id in listed if row_id not in stored):
            raise UsageError(f"{shards.url} has no row {unknown!r}; store.errors() lists those that failed")
        return cls(list(map(str, listed)), chosen=True)

    def keeping(self, present: np.ndarray, name: str) -> list[str]:
        """Return the ids for which `present` is true. If the user chose the ids, all must be present."""
        if self.chosen and not present.all():
            raise UsageError(
                f"{name} has no value for {(~present).sum():,} of these ids, such as "
                f"{self.ids[present.argmin()]!r}; leave those out"
            )
        return [row_id for row_id, kept in zip(self.ids, present.tolist(), strict=True) if kept]


def read_matrix(
    owners: Mapping[str, ShardSet], columns: Sequence[Column], order: RowOrder, indices: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return `[ids, columns, width]` values, and a mask of the ids that have a value in every column.

    `owners` maps each column's name to the shards that hold it.
    """
    _check_stack(columns, indices)
    fields = [f"_indices_{column.name}" if indices else column.name for column in columns]
    places = {row_id: place for place, row_id in enumerate(order.ids)}
    values = np.empty((len(order.ids), len(columns), columns[0].width), np.int32 if indices else np.float32)
    present = np.zeros(values.shape[:2], bool)

    def fill(layers: list[int], table: pa.Table) -> None:
        rows = np.array([places.get(row_id, -1) for row_id in table["id"].to_pylist()])
        table = unpacked(table, columns)
        for layer in layers:
            vectors = table[fields[layer]].combine_chunks()
            own = rows[vectors.is_valid().to_numpy(zero_copy_only=False)]
            found = vectors.flatten().to_numpy().reshape(-1, values.shape[2])
            values[own[own >= 0], layer], present[own[own >= 0], layer] = found[own >= 0], True

    for shards in {owners[column.name] for column in columns}:
        layers = [layer for layer, column in enumerate(columns) if owners[column.name] is shards]
        wanted = list({fields[layer] for layer in layers})
        shards.map_groups(partial(fill, layers), wanted, places if order.chosen else None)
    if len(places) < len(order.ids):
        last = [places[row_id] for row_id in order.ids]
        values, present = values[last], present[last]
    return values, np.all(present, axis=1)


def _check_stack(columns: Sequence[Column], indices: bool) -> None:
    if not columns:
        raise UsageError("name at least one column")
    for column in columns:
        if indices and not column.has_indices:
            raise UsageError(f"{column.tap} has no indices; those come with +topK")
        if column.width != columns[0].width:
            raise UsageError(f"{column.name} and {columns[0].name} differ in width; read them one at a time")


def read_fields(shards: ShardSet, fields: Sequence[str], order: RowOrder) -> pa.Table:
    """Read `fields` in the given order, with nulls for an id that these shards lack."""
    schema = shard_schema(shards.manifest).empty_table().select(["id", *fields]).schema
    groups = shards.map_groups(
        lambda group: group.cast(schema), fields, set(order.ids) if order.chosen else None
    )
    table = pa.concat_tables([schema.empty_table(), *groups])
    table = table.drop_columns("id").take(pc.index_in(pa.array(order.ids, pa.string()), table["id"]))
    return unpacked(table, shards.manifest.columns)
