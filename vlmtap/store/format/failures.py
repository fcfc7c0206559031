"""Reads and writes `_errors/`, which lists the rows that could not be stored.

A running job adds files there. When it ends, it reconciles them: it merges them into one file, without the
ids that were stored after all, and names that file after the index's fingerprint.
"""

import io
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import asdict

import pyarrow as pa
import pyarrow.parquet as pq

from vlmtap.store.backends.base import Location, StoredFile
from vlmtap.store.format.index import Index
from vlmtap.store.format.parquet import list_parquet, open_parquet
from vlmtap.store.format.scratch import ScratchDatabase, open_scratch, read_each
from vlmtap.store.format.target import ShardTarget
from vlmtap.types.record import Failure

ERRORS = "_errors/"
_WITHDRAWN = "withdrawn"
"""The stage of an entry that cancels its id's earlier ones. Reconciling drops it."""
_SCHEMA = pa.schema({"id": pa.string(), "stage": pa.string(), "cause": pa.string()})


def _new_name(target: ShardTarget, suffix: str) -> str:
    """Return a name that sorts after older ones. The lease number comes first, as clocks may differ."""
    return f"{ERRORS}{target.token.partition('-')[0]}-{time.time_ns():020d}-{suffix}.parquet"


def write_failures(target: ShardTarget, failures: Sequence[Failure]) -> None:
    if failures:
        _write(target, failures)


def withdraw_failures(target: ShardTarget, scratch: ScratchDatabase, ids: str) -> None:
    """Take the ids that the query `ids` finds off the list, although they will never be stored."""
    files = list_parquet(target.location, ERRORS)
    scratch.load(
        "failed", _SCHEMA, (table for entry in files for table in _read(target.location, entry.name))
    )
    listed = scratch.rows(f"SELECT DISTINCT id FROM failed SEMI JOIN ({ids}) USING (id)")
    write_failures(target, [Failure(row["id"], _WITHDRAWN, "") for row in listed])


def mark_unreconciled(target: ShardTarget) -> None:
    """Mark a job as unfinished by adding an empty file. A reconciled store has exactly one file here."""
    _write(target, ())


def _write(target: ShardTarget, failures: Sequence[Failure]) -> None:
    # A file's name may not be valid Unicode, and that may be why its row failed.
    rows = [
        {key: text.encode(errors="backslashreplace").decode() for key, text in asdict(failure).items()}
        for failure in {failure.id: failure for failure in failures}.values()
    ]
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows, _SCHEMA), file, write_page_checksum=True)
    file.seek(0)
    target.copy_in(_new_name(target, uuid.uuid4().hex), file)


def is_reconciled(files: Sequence[StoredFile], index: Index) -> bool:
    return len(files) == 1 and files[0].name.endswith(f"-{index.fingerprint}.parquet")


def read_failures(location: Location, index: Index) -> Iterator[pa.Table]:
    """Yield each failed id that is not in `index` once, with its newest cause."""
    return _merge(location, list_parquet(location, ERRORS), index)


def _read(location: Location, name: str) -> Iterator[pa.Table]:
    with open_parquet(location, name) as file:
        if file.schema_arrow != _SCHEMA:
            raise pa.ArrowInvalid("it is not a list of failed rows")
        yield from file.groups()


def _merge(location: Location, files: Sequence[StoredFile], index: Index) -> Iterator[pa.Table]:
    def read(entry: StoredFile) -> pa.Table:
        table = pa.concat_tables([_SCHEMA.empty_table(), *_read(location, entry.name)])
        return table.append_column("file", pa.repeat(entry.name, len(table)))

    if is_reconciled(files, index):
        yield from _read(location, files[0].name)
    elif files:
        with open_scratch() as scratch:
            scratch.load("failed", _SCHEMA.append(pa.field("file", pa.string())), read_each(read, files))
            scratch.load("stored", pa.schema({"id": pa.string()}), index.tables(["id"]))
            yield from scratch.query(
                "SELECT id, stage, cause FROM failed ANTI JOIN stored USING (id) "
                "QUALIFY row_number() OVER (PARTITION BY id ORDER BY file DESC) = 1 "
                f"AND stage != '{_WITHDRAWN}' ORDER BY id"
            )


def reconcile_failures(target: ShardTarget, index: Index) -> int:
    """Merge the files in `_errors/` into one, which may be empty, and return its number of rows."""
    location = target.location
    files = list_parquet(location, ERRORS)
    if is_reconciled(files, index):
        return sum(map(len, _read(location, files[0].name)))
    count = 0
    with tempfile.TemporaryFile() as merged:
        with pq.ParquetWriter(merged, _SCHEMA, write_page_checksum=True) as writer:
            for table in _merge(location, files, index):
                writer.write_table(table)
                count += len(table)
        merged.seek(0)
        target.copy_in(_new_name(target, index.fingerprint), merged)
    for entry in files:
        location.delete(entry.name)
    return count
