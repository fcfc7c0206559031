"""Naming and reading shards."""

import hashlib
import json
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vlmtap.errors import StoreError
from vlmtap.store.backends.base import Location
from vlmtap.store.backends.urls import open_location
from vlmtap.store.format.footer import footer_ids, other_setting
from vlmtap.store.format.manifest import Manifest
from vlmtap.store.format.packing import is_packed, row_dtype
from vlmtap.store.format.pages import ROW_COUNT_MISMATCH
from vlmtap.store.format.parquet import CheckedFile, open_parquet
from vlmtap.store.format.schema import shard_schema

SHARDS = "part-"
REPLACEMENTS = "_redo/part-"
"""The prefix of shards whose rows are about to replace stored ones. Readers ignore them."""


def shard_name(ids: Iterable[str], prefix: str = SHARDS) -> str:
    digest = hashlib.blake2b(json.dumps(sorted(set(ids))).encode(), digest_size=16)
    return f"{prefix}{digest.hexdigest()}.parquet"


@contextmanager
def open_shard(location: Location, manifest: Manifest, name: str) -> Iterator[CheckedFile]:
    """Open a shard. Raise StoreError if it was not written for a store with this manifest."""
    with open_parquet(location, name) as shard:
        if difference := _difference(shard, manifest):
            raise StoreError(
                f"{location.url}/{name} is not of this store ({difference}); "
                "move it out and run the job again"
            )
        yield shard


def _difference(shard: CheckedFile, manifest: Manifest) -> str | None:
    found, wanted = shard.schema_arrow, shard_schema(manifest)
    if odd := set(found.names) ^ set(wanted.names):
        return f"only one of them has the column {min(odd)!r}"
    for field in found:
        own = wanted.field(field.name)
        if _plain_type(field) != _plain_type(own):
            return f"its column {field.name!r} is {_plain_type(field)}, not {_plain_type(own)}"
        for key, value in (own.metadata or {}).items():
            if (other := (field.metadata or {}).get(key, value)) != value:
                return f"its column {field.name!r} has {key.decode()} {other.decode()}, not {value.decode()}"
    setting = other_setting(shard, manifest)
    return setting and f"it was written with another {setting}"


def _plain_type(field: pa.Field) -> str:
    """Describe a type, without what Parquet may change: a list's item name and the types in `meta`."""
    if pa.types.is_struct(field.type):
        return f"struct{field.type.names}"
    return str(field.type).replace("element: ", "").replace("item: ", "")


def checked_rows(table: pa.Table, manifest: Manifest) -> pa.Table:
    """Return `table`, after checking that each `[rows, width]` value has one row for each position.

    Such a tap, like a packed vector, is stored as binary, so its type does not show its width.
    """
    names = set(table.column_names)
    for column in manifest.columns:
        row_bytes = row_dtype(column).itemsize
        if column.one_row and is_packed(column) and column.name in names:
            if pc.any(pc.not_equal(pc.binary_length(table[column.name]), row_bytes)).as_py():
                raise pa.ArrowInvalid("a packed vector has the wrong size")
        elif {column.name, positions := f"_positions_{column.name}"} <= names:
            counts = pc.list_value_length(table[positions]).cast(pa.int64())
            if pc.binary_length(table[column.name]) != pc.multiply(counts, row_bytes):
                raise pa.ArrowInvalid(ROW_COUNT_MISMATCH)
    return table.replace_schema_metadata()


def shard_ids(shard: CheckedFile) -> pa.Array:
    """Return a shard's ids without fetching features. For a job's shard, the footer is enough."""
    if (ids := footer_ids(shard)) is not None:
        return ids
    chunks = [chunk for table in shard.groups(["id"]) for chunk in table["id"].chunks]
    return pa.chunked_array(chunks, pa.string()).combine_chunks()


def read_shard_ids(url: str, name: str) -> pa.Array:
    with open_parquet(open_location(url), name) as shard:
        return shard_ids(shard)


def group_by_id(shard: CheckedFile) -> dict[str, int]:
    ids = shard_ids(shard).to_pylist()
    return dict(zip(ids, np.repeat(range(shard.num_row_groups), shard.counts).tolist(), strict=True))


def read_row_groups(
    location: Location,
    manifest: Manifest,
    name: str,
    skip: Collection[str] = (),
    columns: Sequence[str] | None = None,
    only: Container[str] | None = None,
) -> Iterator[pa.Table]:
    """Yield a shard's row groups, without the ids in `skip`. `columns` must include `id`.

    If `only` is given, a group that has none of those ids is not read.
    """
    with open_shard(location, manifest, name) as shard:
        for group in range(shard.num_row_groups):
            if only is not None and not any(
                x in only for x in shard.read_group(group, ["id"])[0].to_pylist()
            ):
                continue
            table = shard.read_group(group, columns)
            if skip:
                table = table.filter([row_id not in skip for row_id in table["id"].to_pylist()])
            if len(table):
                yield checked_rows(table, manifest)


def read_row(location: Location, manifest: Manifest, name: str, row_id: str) -> pa.Table | None:
    with open_shard(location, manifest, name) as shard:
        groups: Sequence[int] = range(shard.num_row_groups)
        if (noted := footer_ids(shard)) is not None and (row := pc.index(noted, row_id).as_py()) >= 0:
            groups = [shard.group_of(row), *groups]  # another tool may have sorted the rows since
        for group in groups:
            ids = shard.read_group(group, ["id"])["id"].to_pylist()
            if row_id in ids:
                return checked_rows(shard.read_group(group).slice(ids.index(row_id), 1), manifest)
    return None
