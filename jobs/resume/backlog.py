"""Finds the rows of a corpus that are not stored yet, and those that have changed since.

The ids are joined in a scratch database, which has a memory limit and spills to disk, so the driver can
handle a corpus of any size. Ray tasks compare the stored rows with the corpus.
"""

import heapq
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from vlmtap.corpus import Corpus
from vlmtap.jobs.digests import Loader
from vlmtap.jobs.listing import LISTED, CorpusListing, list_corpus
from vlmtap.jobs.ray_data import configured
from vlmtap.jobs.resume.deep_images import refuse_rescaled_images
from vlmtap.jobs.resume.documents import match_documents
from vlmtap.jobs.resume.input_check import StoredRow
from vlmtap.jobs.resume.row_changes import RowStatus, compare_rows
from vlmtap.jobs.selection import DIGEST, RowSelection, select_rows
from vlmtap.store import WriteSession
from vlmtap.store.format.moves import load_moves, save_moves, with_moves
from vlmtap.store.format.row_digest import UNKNOWN, RowDigest
from vlmtap.store.format.scratch import ScratchDatabase, open_scratch
from vlmtap.store.write.additions import AdditionSession
from vlmtap.store.write.id_tables import load_rows

PENDING = "pending"
"""The name of the table of ids that the job has to store."""

_CHANGED_IDS_NAMED = 20
_ROWS_PREPARED_AGAIN = 3
_MOVED = "moved"
_VERDICTS = pa.schema(
    {"id": pa.string(), "verdict": pa.string(), "pickled": pa.large_binary(), "digest": pa.string()}
)
"""The results of comparing rows.

`pickled` holds a relabelled row's `meta`, or a `StoredRow` for the input check. A row whose images have moved
has one more entry, with its current `digest`.
"""


@dataclass(frozen=True)
class Backlog:
    """The result of comparing a corpus with a store: what is left to do, and what has changed."""

    rows: int
    """The number of rows in the corpus, up to the limit."""
    in_store: int
    """The number of distinct ids in the store, whether or not they are in this corpus."""
    pending: RowSelection
    """The rows that are not stored."""
    changed: RowSelection
    """The stored rows whose text or image has changed since."""
    first_changed: list[str]
    relabelled: int
    """The number of stored rows of which only the labels have changed."""
    unchecked: int
    """The number of stored rows that cannot be compared, because the row or its image is unreadable."""
    samples: list[StoredRow]
    """A few unchanged stored rows, for `check_prepared_inputs`."""
    outside: int = 0
    """When adding taps, the number of corpus rows that the store does not have."""
    absent: int = 0
    """When adding taps, the number of stored rows that lack them and are not in the corpus."""


def count_corpus_rows(corpus: Corpus, limit: int | None) -> int:
    """Count the corpus's rows, and refuse an id that appears twice."""
    with open_scratch() as scratch:
        return list_corpus(corpus, limit, scratch, keep_rows=False).count


def find_backlog(
    scratch: ScratchDatabase, corpus: Corpus, limit: int | None, session: WriteSession, load: Loader
) -> Backlog:
    """Compare the corpus's first `limit` rows with the store.

    This leaves tables in `scratch` for `new_labels`. When taps are added, only the store's unchanged rows can
    be pending.
    """
    listing = list_corpus(corpus, limit, scratch)
    store = session.store if isinstance(session, AdditionSession) else session
    load_rows(scratch, "stored", store.target, store.shards(), with_digests=True)
    if corpus.layout.splits_pages:
        match_documents(scratch, store.target)
    load_moves(scratch, store.target)
    samples = _compare_stored_rows(scratch, listing, load)
    if scratch.count(moved := f"verdicts WHERE verdict = '{_MOVED}'"):
        save_moves(scratch, store.target, f"SELECT id, digest FROM {moved}")
    scratch.create("changed", f"SELECT id FROM verdicts WHERE verdict = '{RowStatus.CHANGED}'")
    outside = absent = 0
    if store is session:
        done = "stored"
        scratch.create(PENDING, f"FROM {LISTED} ANTI JOIN stored USING (id)")
    else:
        load_rows(scratch, done := "added", session.target, session.shards())
        scratch.create(
            PENDING, "SELECT id FROM common ANTI JOIN added USING (id) ANTI JOIN changed USING (id)"
        )
        outside = listing.count - scratch.count("common")
        lacking = f"stored ANTI JOIN {LISTED} USING (id) ANTI JOIN added USING (id)"
        absent = scratch.count(f"(SELECT DISTINCT id FROM {lacking})")
    return Backlog(
        rows=listing.count,
        in_store=scratch.count(f"(SELECT DISTINCT id FROM {done})"),
        pending=select_rows(listing, scratch, PENDING),
        changed=select_rows(listing, scratch, "changed"),
        first_changed=[
            row["id"] for row in scratch.rows(f"FROM changed ORDER BY id LIMIT {_CHANGED_IDS_NAMED}")
        ],
        relabelled=scratch.count(f"verdicts WHERE verdict = '{RowStatus.RELABELLED}'"),
        unchecked=scratch.count(
            f"verdicts ANTI JOIN {PENDING} USING (id) WHERE verdict = '{RowStatus.UNCHECKED}'"
        ),
        samples=samples,
        outside=outside,
        absent=absent,
    )


def new_labels(scratch: ScratchDatabase) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each shard with relabelled rows, and their new `meta` by id. Call `find_backlog` first."""
    relabelled = f"FROM verdicts JOIN stored USING (id) WHERE verdict = '{RowStatus.RELABELLED}'"
    for shard, rows in scratch.grouped(relabelled, "shard"):
        yield shard, {row["id"]: pickle.loads(row["pickled"]) for row in rows}


def _compare_stored_rows(scratch: ScratchDatabase, listing: CorpusListing, load: Loader) -> list[StoredRow]:
    """Create the tables `common`, of rows in both corpus and store, and `verdicts`, of those that differ.

    Return a few unchanged rows.
    """
    rows = f"stored SEMI JOIN {LISTED} USING (id)"
    scratch.create("common", f"SELECT id, digest FROM {rows} QUALIFY row_number() OVER (PARTITION BY id) = 1")
    if scratch.count("moves"):
        scratch.create("common", with_moves("common"))
    common = select_rows(listing, scratch, "common", with_digests=True)
    samples: list[StoredRow] = []

    def differences() -> Iterator[pa.Table]:
        compare_block = partial(_compare_block, load=load)
        statuses = common.rows().map_batches(compare_block, batch_format="pyarrow", batch_size=None)
        for table in configured(statuses).iter_batches(batch_format="pyarrow", batch_size=None):
            is_sample = pc.equal(table["verdict"], RowStatus.SAME.value)
            offered = map(pickle.loads, table.filter(is_sample)["pickled"].to_pylist())
            samples[:] = heapq.nlargest(_ROWS_PREPARED_AGAIN, [*samples, *offered], key=lambda one: one.worth)
            yield table.filter(pc.invert(is_sample))

    scratch.load("verdicts", _VERDICTS, differences() if common.count else ())
    holders = (
        scratch.rows("SELECT id, shard FROM stored WHERE id IN ?", [[one.id for one in samples]])
        if samples
        else ()
    )
    shards = {row["id"]: row["shard"] for row in holders}
    return [replace(one, shard=shards[one.id]) for one in samples]


def _compare_block(block: pa.Table, load: Loader) -> pa.Table:
    """Compare a block with the store. Return the rows that differ, and a few that do not as samples."""
    digests = [RowDigest.parse(digest) for digest in block[DIGEST].to_pylist()]
    block = block.drop_columns(DIGEST)
    refuse_rescaled_images(block, digests, load)
    comparisons, ids = compare_rows(block, digests, load), block["id"].to_pylist()
    statuses = [one.verdict for one in comparisons]
    found: list[tuple[str, RowStatus, object]] = []
    for number, verdict in enumerate(statuses):
        if verdict in (RowStatus.CHANGED, RowStatus.UNCHECKED):
            found.append((ids[number], verdict, None))
        elif verdict is RowStatus.RELABELLED:
            found.append((ids[number], verdict, block["meta"][number].as_py() or {}))
    image_counts = pc.list_value_length(block["images"]).to_pylist()
    usable = (n for n, verdict in enumerate(statuses) if verdict in (RowStatus.SAME, RowStatus.RELABELLED))
    # A row with an image, and with a hash of its pixels, tests the most.
    worths = {number: bool(image_counts[number]) + (digests[number].pixels != UNKNOWN) for number in usable}
    for number in heapq.nlargest(_ROWS_PREPARED_AGAIN, worths, key=worths.__getitem__):
        found.append(
            (ids[number], RowStatus.SAME, StoredRow(block.take([number]), digests[number], worths[number]))
        )
    rows = [{"id": name, "verdict": str(kind), "pickled": pickle.dumps(value)} for name, kind, value in found]
    rows += [
        {"id": name, "verdict": _MOVED, "digest": str(one.moved)}
        for name, one in zip(ids, comparisons, strict=True)
        if one.moved
    ]
    return pa.Table.from_pylist(rows, _VERDICTS)
