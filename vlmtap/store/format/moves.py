"""`_index/moves.parquet`, which records images that have moved since their rows were stored.

A resumed job hashes an image again if its location or modification time differs from the digest in the
shard's footer. This file saves the next job that work without rewriting the shard. An entry is valid only
while its row has the same content hash.
"""

import logging
import tempfile

import pyarrow as pa
import pyarrow.parquet as pq

from vlmtap.errors import StoreError
from vlmtap.store.format.parquet import open_parquet
from vlmtap.store.format.row_digest import UNKNOWN, RowDigest
from vlmtap.store.format.scratch import ScratchDatabase
from vlmtap.store.format.target import ShardTarget

MOVES = "_index/moves.parquet"
_SCHEMA = pa.schema(dict.fromkeys(("id", "versions", "content"), pa.string()))

logger = logging.getLogger(__name__)


def load_moves(scratch: ScratchDatabase, target: ShardTarget) -> None:
    """Load the file into the table `moves`. The table is empty if the file is missing or damaged."""
    scratch.load("moves", _SCHEMA, ())
    if target.location.exists(MOVES):
        try:
            with open_parquet(target.location, MOVES) as file:
                scratch.load("moves", _SCHEMA, file.groups(_SCHEMA.names))
        except StoreError as error:
            logger.warning("moved images are hashed again: %s", error)


def with_moves(rows: str) -> str:
    """Return SQL for the `id` and `digest` of the table `rows`, with versions updated from `moves`."""
    moved = " || ".join(name if name == "versions" else _digest_part(name) for name in RowDigest._fields)
    return (
        f"SELECT id, if({_digest_part('content')} = content, {moved}, digest) AS digest "
        f"FROM {rows} LEFT JOIN moves USING (id)"
    )


def save_moves(scratch: ScratchDatabase, target: ShardTarget, found: str) -> None:
    """Add to the file the rows of the query `found`, which has each one's `id` and new `digest`."""
    parts = ", ".join(f"{_digest_part(name)} AS {name}" for name in ("versions", "content"))
    new = f"SELECT id, {parts} FROM ({found})"
    with tempfile.TemporaryFile() as file:
        with pq.ParquetWriter(file, _SCHEMA, write_page_checksum=True) as writer:
            for table in scratch.query(f"{new} UNION ALL FROM moves ANTI JOIN ({found}) USING (id)"):
                writer.write_table(table)
        file.seek(0)
        target.copy_in(MOVES, file, replace=True)


def _digest_part(name: str) -> str:
    """The SQL for one part of the column `digest`."""
    return f"substr(digest, {RowDigest._fields.index(name) * len(UNKNOWN) + 1}, {len(UNKNOWN)})"
