"""Loads the ids of a store's shards into a scratch database, for joins."""

from collections.abc import Iterable

import pyarrow as pa

from vlmtap.store.format.footer import row_digests
from vlmtap.store.format.parquet import CheckedFile
from vlmtap.store.format.row_digest import UNKNOWN, RowDigest, hash_of_labels
from vlmtap.store.format.scratch import ScratchDatabase, read_each
from vlmtap.store.format.shards import open_shard, shard_ids
from vlmtap.store.format.target import ShardTarget

_IDS = pa.schema({"id": pa.string(), "shard": pa.string()})
_DIGESTS = _IDS.append(pa.field("digest", pa.string()))


def load_rows(
    scratch: ScratchDatabase,
    table: str,
    target: ShardTarget,
    shards: Iterable[str],
    with_digests: bool = False,
) -> None:
    """Create `table` with `id`, `shard` and optionally `digest`. An unfinished store may repeat an id."""
    location, manifest = target.location, target.manifest
    schema = _DIGESTS if with_digests else _IDS

    def read(name: str) -> pa.Table:
        with open_shard(location, manifest, name) as shard:
            ids = shard_ids(shard)
            columns = [ids, pa.repeat(name, len(ids))]
            if with_digests:
                digests = _digests(shard, has_labels=manifest.meta_type is not None)
                columns.append([digests.get(row_id, "") for row_id in ids.to_pylist()])
        return pa.table(columns, schema=schema)

    scratch.load(table, schema, read_each(read, shards))


def _digests(shard: CheckedFile, has_labels: bool) -> dict[str, str]:
    """Return a shard's row digests. Older ones lack a hash of the labels, which is then computed here."""
    digests = row_digests(shard)
    has_all = len(digests) == shard.metadata.num_rows
    shortest = RowDigest.parse(min(digests.values(), key=len) if has_all else "")
    if has_labels and shortest.labels == UNKNOWN:
        for group in shard.groups(["id", "meta"]):
            for row in group.to_pylist():
                noted = RowDigest.parse(digests.get(row["id"], ""))
                if noted.labels == UNKNOWN:
                    digests[row["id"]] = str(noted._replace(labels=hash_of_labels(row["meta"])))
    return digests
