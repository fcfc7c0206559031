"""A temporary DuckDB database, for sorting and joining more ids than fit in memory."""

import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import groupby, islice
from operator import itemgetter
from typing import Any, TypeVar

import pyarrow as pa

from vlmtap.errors import StoreError

_LIMITS = {"memory_limit": "512MB", "threads": 1}
"""What does not fit spills to disk. With 192 MB, DuckDB cannot group ten million ids at all."""
_READERS = 16
BATCH_ROWS = 1 << 16

Item = TypeVar("Item")
Result = TypeVar("Result")


class ScratchDatabase:
    """A DuckDB database that spills to a temporary folder. It sees only the rows loaded into it."""

    def __init__(self, database: Any) -> None:
        self._database = database

    def load(self, table: str, schema: pa.Schema, pieces: Iterable[pa.Table]) -> None:
        """Create or replace `table` with the rows of `pieces`."""
        with explaining_temporary_files():
            self._database.execute(f"DROP TABLE IF EXISTS {table}")
            self._database.from_arrow(schema.empty_table()).create(table)
        pending: list[pa.Table] = []
        rows = 0
        for piece in pieces:
            pending.append(piece)
            rows += len(piece)
            if rows >= BATCH_ROWS or len(pending) >= 1024:
                self._insert(table, pending)
                pending, rows = [], 0
        if pending:
            self._insert(table, pending)

    def create(self, table: str, sql: str) -> None:
        """Create or replace `table` with a query's result."""
        with explaining_temporary_files():
            self._database.execute(f"CREATE OR REPLACE TABLE {table} AS {sql}")

    def query(
        self, sql: str, batch_rows: int = BATCH_ROWS, parameters: Sequence[object] = ()
    ) -> Iterator[pa.Table]:
        """Yield the result in batches. Read it to the end before running another query."""
        with explaining_temporary_files():
            for batch in self._database.sql(sql, params=parameters or None).to_arrow_reader(batch_rows):
                if len(batch):
                    yield pa.table(batch)

    def rows(self, sql: str, parameters: Sequence[object] = ()) -> Iterator[dict[str, Any]]:
        return (row for table in self.query(sql, parameters=parameters) for row in table.to_pylist())

    def grouped(self, sql: str, column: str) -> Iterator[tuple[Any, Iterator[dict[str, Any]]]]:
        """Each value of `column` in the result, with its rows."""
        return groupby(self.rows(f"FROM ({sql}) ORDER BY {column}"), itemgetter(column))

    def count(self, table: str) -> int:
        (row,) = self.rows(f"SELECT count(*) AS count FROM {table}")
        return row["count"]

    def _insert(self, table: str, pieces: list[pa.Table]) -> None:
        with explaining_temporary_files():
            self._database.from_arrow(pa.concat_tables(pieces).combine_chunks()).insert_into(table)


@contextmanager
def open_scratch() -> Iterator[ScratchDatabase]:
    import duckdb  # reading a finished store does without it

    config: dict[str, Any] = {**_LIMITS, "autoinstall_known_extensions": False}
    with ExitStack() as opened:
        with explaining_temporary_files():
            folder = opened.enter_context(tempfile.TemporaryDirectory(prefix="vlmtap-"))
            database = opened.enter_context(duckdb.connect(config={**config, "temp_directory": folder}))
            database.execute("SET enable_progress_bar = false")
        yield ScratchDatabase(database)


@contextmanager
def explaining_temporary_files() -> Iterator[None]:
    """Turns a full or missing temporary folder into a StoreError that names it."""
    import duckdb

    try:
        yield
    except (OSError, duckdb.OperationalError) as error:
        cause = str(error).partition("\n")[0]
        raise StoreError(
            f"cannot sort the store's ids in {tempfile.gettempdir()} (TMPDIR): {cause}"
        ) from error


def read_each(read: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Map `read` over `items` in threads, in order, holding only a few results at a time.

    The first item is read alone, so that its location learns how much of a footer to prefetch.
    """
    remaining = iter(items)
    yield from map(read, islice(remaining, 1))
    with ThreadPoolExecutor(_READERS) as pool:
        window = deque(pool.submit(read, item) for item in islice(remaining, 2 * _READERS))
        while window:
            result = window.popleft().result()
            window.extend(pool.submit(read, item) for item in islice(remaining, 1))
            yield result
