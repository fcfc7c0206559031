"""Replaces stored rows or their labels.

A shard is replaced atomically by one with the same name and the same ids. Every reader, including a plain
Parquet reader, therefore sees each id exactly once, even if the job is killed.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import pyarrow as pa

from vlmtap.store.format.footer import row_digests
from vlmtap.store.format.row_digest import RowDigest, hash_of_labels
from vlmtap.store.format.shards import open_shard, read_row_groups
from vlmtap.store.format.target import ShardTarget
from vlmtap.store.write.writer import rewrite_shard


def replace_rows(target: ShardTarget, name: str, replacements: Mapping[str, Collection[str]]) -> None:
    """Replace rows of the shard `name`.

    `replacements` maps each shard in `_redo/` to the ids whose new rows it holds.
    """
    location, manifest = target.location, target.manifest
    replaced = {row_id for ids in replacements.values() for row_id in ids}
    digests = {key: digest for key, digest in _digests(target, name).items() if key not in replaced}
    for source, ids in replacements.items():
        digests |= {key: digest for key, digest in _digests(target, source).items() if key in ids}

    def groups() -> Iterator[pa.Table]:
        yield from read_row_groups(location, manifest, name, skip=replaced)
        for source, ids in replacements.items():
            for table in read_row_groups(location, manifest, source, only=ids):
                yield table.filter([row_id in ids for row_id in table["id"].to_pylist()])

    rewrite_shard(target, name, groups(), digests)


def replace_labels(target: ShardTarget, name: str, labels: Mapping[str, Mapping[str, Any]]) -> None:
    """Replace the `meta` of the rows with these ids. Their features are copied unchanged."""
    digests = _digests(target, name)
    for row_id in labels.keys() & digests.keys():
        digests[row_id] = str(
            RowDigest.parse(digests[row_id])._replace(labels=hash_of_labels(labels[row_id]))
        )

    def relabelled(table: pa.Table) -> pa.Table:
        ids, old = table["id"].to_pylist(), table["meta"].combine_chunks()
        new = pa.array([labels.get(row_id) for row_id in ids], old.type)
        chosen = [row + len(ids) * (row_id in labels) for row, row_id in enumerate(ids)]
        return table.drop_columns("meta").append_column("meta", pa.concat_arrays([old, new]).take(chosen))

    groups = read_row_groups(target.location, target.manifest, name)
    rewrite_shard(target, name, map(relabelled, groups), digests)


def _digests(target: ShardTarget, name: str) -> dict[str, str]:
    with open_shard(target.location, target.manifest, name) as shard:
        return row_digests(shard)
