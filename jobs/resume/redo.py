"""Applies a job's corrections to a store: new labels, and replacements for changed rows.

`--redo-changed` writes the replacements into `_redo/`, which readers ignore. They replace the old rows only
once they are complete there, so a kill at any moment leaves either the old row or the new one.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from vlmtap.store import ShardTarget, WriteSession
from vlmtap.store.format.index import INDEX
from vlmtap.store.format.scratch import ScratchDatabase, open_scratch
from vlmtap.store.format.shards import REPLACEMENTS
from vlmtap.store.read.added_rows import read_additions
from vlmtap.store.write.id_tables import load_rows
from vlmtap.store.write.replacing import replace_labels, replace_rows
from vlmtap.store.write.writer import remove_rows

_TASKS_IN_FLIGHT = 64


def update_labels(session: WriteSession, labels_by_shard: Iterable[tuple[str, dict[str, Any]]]) -> None:
    _for_each_shard(replace_labels, session.target, labels_by_shard)


def apply_replacements(session: WriteSession) -> list[str]:
    """Move the rows of `_redo/` into the store.

    Return the name of one tap from each set of added taps, which the new rows lack.
    """
    target, waiting = session.target, session.shards(REPLACEMENTS)
    if not waiting:
        return []
    with open_scratch() as scratch:
        load_rows(scratch, "written", target, waiting)
        load_rows(scratch, "stored", target, session.shards())
        once_each = "QUALIFY row_number() OVER (PARTITION BY id) = 1"
        scratch.create("replacements", f"SELECT id, shard AS source FROM written {once_each}")
        added = remove_added_taps(scratch, "replacements", target)
        _for_each_shard(replace_rows, target, _replacements_by_shard(scratch))
    target.check()
    for name in waiting:
        target.location.delete(name)
    return added


def remove_added_taps(scratch: ScratchDatabase, table: str, store: ShardTarget) -> list[str]:
    """Delete the added taps of the ids in `table`, so that a new row does not inherit an old row's.

    Return the name of one tap from each set of added taps.
    """
    additions = read_additions(store.url, store.manifest)
    for addition in additions:
        with WriteSession(addition.url, addition.manifest) as session:
            load_rows(scratch, "taps", session.target, session.shards())
            scratch.create("stale", f"FROM taps SEMI JOIN {table} USING (id)")
            if scratch.count("stale"):
                session.target.location.delete(INDEX)  # Otherwise readers would report those rows as lost.
                stale = (
                    (name, {row["id"] for row in rows})
                    for name, rows in scratch.grouped("FROM stale", "shard")
                )
                _for_each_shard(remove_rows, session.target, stale)
    return [addition.manifest.columns[0].name for addition in additions]


def _replacements_by_shard(scratch: ScratchDatabase) -> Iterator[tuple[str, dict[str, set[str]]]]:
    for name, rows in scratch.grouped(
        "SELECT shard, source, id FROM stored JOIN replacements USING (id)", "shard"
    ):
        ids_by_source = defaultdict(set)
        for row in rows:
            ids_by_source[row["source"]].add(row["id"])
        yield name, dict(ids_by_source)


def _for_each_shard(
    change: Callable[[ShardTarget, str, Any], None], target: ShardTarget, work: Iterable[tuple[str, Any]]
) -> None:
    """Run `change` in a Ray task for each shard's name and argument."""
    import ray  # A job's arguments are checked before Ray, which loads slowly, is imported.

    task, running = ray.remote(change), []
    for name, argument in work:
        running.append(task.remote(target, name, argument))
        if len(running) >= _TASKS_IN_FLIGHT:
            done, running = ray.wait(running)
            ray.get(done)
    ray.get(running)
