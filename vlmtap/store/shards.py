"""Naming, listing and reading shards."""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from vlmtap.errors import StoreError
from vlmtap.store.location import Entry, Location
from vlmtap.store.urls import open_location

SHARDS = "part-"


def shard_name(ids: Iterable[str]) -> str:
    digest = hashlib.blake2b(json.dumps(sorted(set(ids))).encode(), digest_size=16)
    return f"{SHARDS}{digest.hexdigest()}.parquet"


def list_parquet(location: Location, prefix: str) -> list[Entry]:
    entries = location.list(prefix)
    return sorted(e for e in entries if e.name.endswith(".parquet") and "/" not in e.name[len(prefix) :])


@contextmanager
def open_parquet(location: Location, name: str) -> Iterator[pq.ParquetFile]:
    try:
        with location.open(name) as file:
            # Read-ahead would merge the small reads of one column into a read of the whole file.
            yield pq.ParquetFile(file, pre_buffer=False)
    except FileNotFoundError:
        raise StoreError(f"{location.url}/{name} is gone; open the store again") from None
    except (pa.ArrowInvalid, OSError) as error:
        raise StoreError(
            f"{location.url}/{name} cannot be read ({' '.join(str(error).split())}); "
            "if it is damaged, delete it and run the job again"
        ) from error


def read_shard_ids(url: str, name: str) -> pa.Array:
    """The ids of one shard, without fetching its features."""
    with open_parquet(open_location(url), name) as shard:
        return shard.read(["id"], use_threads=False)["id"].combine_chunks()


def read_row_groups(
    location: Location, name: str, skip: Collection[str] = (), columns: Sequence[str] | None = None
) -> Iterator[pa.Table]:
    """A shard's rows, less the ids in `skip`, one row group at a time. `columns` must include `id`."""
    with open_parquet(location, name) as shard:
        for group in range(shard.num_row_groups):
            table = shard.read_row_group(group, columns, use_threads=False)
            if skip:
                table = table.filter([row_id not in skip for row_id in table["id"].to_pylist()])
            if len(table):
                yield table


def read_row(location: Location, name: str, row_id: str) -> pa.Table | None:
    with open_parquet(location, name) as shard:
        for group in range(shard.num_row_groups):
            ids = shard.read_row_group(group, ["id"], use_threads=False)["id"].to_pylist()
            if row_id in ids:
                return shard.read_row_group(group, use_threads=False).slice(ids.index(row_id), 1)
    return None
