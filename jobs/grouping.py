"""Brings the rows about one image together, so that they share a shard, and so a replica and its caches."""

import pyarrow as pa

_TEXT_COLUMNS = ("prompt", "messages", "answer")


def group_by_image(rows: pa.Table) -> pa.Table:
    """Images keep the order in which they first appear in this block of rows."""
    if not len(rows) or all(rows[name].null_count == len(rows) for name in _TEXT_COLUMNS):
        return rows
    groups: dict[int, list[int]] = {}
    for index, images in enumerate(rows["images"].to_pylist()):
        key = hash(tuple((blob["data"], blob["location"], blob["offset"]) for blob in images or ()))
        groups.setdefault(key, []).append(index)
    return rows.take([index for group in groups.values() for index in group])
