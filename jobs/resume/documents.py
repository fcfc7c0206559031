"""Matches a store's rows and failures that go by a whole document's id with the corpus's pages."""

from vlmtap.errors import UsageError
from vlmtap.jobs.listing import LISTED
from vlmtap.store import ShardTarget
from vlmtap.store.format.failures import withdraw_failures
from vlmtap.store.format.scratch import ScratchDatabase


def match_documents(scratch: ScratchDatabase, store: ShardTarget) -> None:
    """Refuse a store that holds a document as one image, as earlier releases stored a TIFF's first page.

    A document that could not be opened failed under its own id. If it has pages by now, that failure goes.
    `scratch` must have the table `stored`.
    """
    pages = f"{LISTED} WHERE id LIKE '%#page=%'"
    files = f"SELECT DISTINCT regexp_replace(id, '#page=[0-9]+$', '') AS id FROM {pages}"
    scratch.create("documents", f"FROM ({files}) ANTI JOIN {LISTED} USING (id)")
    for row in scratch.rows("FROM documents SEMI JOIN stored USING (id) ORDER BY id LIMIT 1"):
        raise UsageError(
            f"the store cannot be continued: its row {row['id']!r} is the first page of a file whose pages "
            "this job would store under ids of their own, so that page would be there twice; "
            "use another output"
        )
    if scratch.count("documents"):
        withdraw_failures(store, scratch, "FROM documents")
