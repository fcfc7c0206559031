"""A job's first pass over its corpus, which counts the rows and finds a repeated id."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import ray
from ray.data import Dataset

from vlmtap.corpus import Corpus
from vlmtap.errors import UsageError
from vlmtap.jobs.ray_data import configured
from vlmtap.store.format.scratch import ScratchDatabase

LISTED = "listed"
"""The table of the corpus's ids."""
SHARE_OF_OBJECT_STORE = 0.25
"""Rows that fit in this share of a node's object store are kept, so that the corpus is read only once."""

_IDS = pa.schema({"id": pa.string()})


@dataclass(frozen=True)
class CorpusListing:
    rows: Dataset
    count: int
    """The number of rows within the job's limit."""
    has_more: bool
    """Whether `rows` may go on past the limit."""


def list_corpus(
    corpus: Corpus, limit: int | None, scratch: ScratchDatabase, keep_rows: bool = True
) -> CorpusListing:
    """Load the first `limit` ids into the table `LISTED`."""
    # Rows that hold whole images would not fit, and their ids alone are much quicker to read.
    keep_rows = keep_rows and not _holds_images(corpus.head)
    room = SHARE_OF_OBJECT_STORE * _object_store_bytes() if keep_rows else -1
    kept: list[ray.ObjectRef] = []

    def ids() -> Iterator[pa.Table]:
        nonlocal room
        blocks = first_rows(corpus.dataset() if keep_rows else corpus.ids(), limit)
        for bundle in blocks.iter_internal_ref_bundles():
            filled = [
                block
                for block, about in zip(bundle.block_refs, bundle.metadata, strict=True)
                if about.num_rows
            ]
            room -= bundle.size_bytes()
            kept.extend(filled)
            if room < 0:
                kept.clear()
            yield from ray.get([_ids_of.remote(block) for block in filled])

    scratch.load(LISTED, _IDS, ids())
    for row in scratch.rows(
        f"SELECT min(id) AS id FROM (SELECT id FROM {LISTED} GROUP BY id HAVING count(*) > 1)"
    ):
        if row["id"] is not None:
            raise UsageError(
                f"the id {row['id']!r} appears more than once; make the ids unique, "
                "name another column with --id-column, or use --number-rows"
            )
    rows = ray.data.from_arrow_refs(kept) if kept else corpus.dataset()
    return CorpusListing(rows, scratch.count(LISTED), has_more=limit is not None and not kept)


def first_rows(rows: Dataset, limit: int | None) -> Dataset:
    """Returns the first `limit` rows, which are the same on every run whichever read task ends first."""
    return configured(rows) if limit is None else configured(rows, ordered=True).limit(limit)


@ray.remote(num_cpus=0)
def _ids_of(block: pa.Table) -> pa.Table:
    """Returns a block's ids. It is a Ray task, so that the rows never pass through the driver."""
    return block.select(["id"])


def _holds_images(rows: pa.Table) -> bool:
    data = pc.struct_field(pc.list_flatten(rows["images"]), "data")
    return data.null_count < len(data)


def _object_store_bytes() -> float:
    nodes = (node for node in ray.nodes() if node["Alive"])
    return min(node["Resources"].get("object_store_memory", 0) for node in nodes)
