"""Checks that a resumed job preprocesses a stored row exactly as the first job did.

Equal settings do not ensure that. Another release of transformers, Pillow or vlmtap can tokenise, decode or
resize differently.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from vlmtap.errors import RequestError, UsageError
from vlmtap.jobs.digests import Loader
from vlmtap.store import ShardTarget
from vlmtap.store.format.row_digest import RowDigest, differ
from vlmtap.store.format.shards import read_row
from vlmtap.types.record import PreparedInput
from vlmtap.types.request import Request

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredRow:
    """A row of the corpus that the store holds, with the same text and images."""

    row: pa.Table
    digest: RowDigest
    worth: int
    """The row's rank as a sample. It is higher if the row exercises more of the preprocessing."""
    shard: str = ""

    @property
    def id(self) -> str:
        return self.row["id"][0].as_py()


def check_prepared_inputs(
    store: ShardTarget,
    samples: Sequence[StoredRow],
    load: Loader,
    prepare: Callable[[Request], PreparedInput],
    versions: Mapping[str, Any],
) -> None:
    """Raise UsageError if a sample's token ids or pixels differ from the stored ones.

    `versions` has this job's library versions, for the message.
    """
    for sample in samples:
        requests, _ = load(sample.row)
        for request in requests:
            try:
                prepared = prepare(replace(request, digest=str(sample.digest)))
            except RequestError as error:
                logger.warning("the stored row %r cannot be prepared again as a check: %s", request.id, error)
                continue
            if difference := _difference(store, sample, prepared):
                raise UsageError(
                    f"{store.url} cannot be continued: its row {request.id!r} has not changed, but now comes "
                    f"out with {difference}, so new rows would not match the stored ones"
                    f"{_other_versions(store.manifest.versions, versions)}. "
                    "Use another output, or the libraries that began this one"
                )


def _difference(store: ShardTarget, sample: StoredRow, prepared: PreparedInput) -> str | None:
    stored = read_row(store.location, store.manifest, sample.shard, sample.id)
    assert stored is not None  # The job holds the lease, and has just read this id in that shard.
    now = RowDigest().with_hashes(prepared.hashes)
    if differ(sample.digest.content, now.content):  # Such as a URL that serves another picture by now.
        logger.warning(
            "the image of the stored row %r has changed, though its address and version have not", sample.id
        )
        return None
    if stored["prompt_token_ids"][0].as_py() != prepared.token_ids:
        return "other token ids"
    return "other pixels" if differ(sample.digest.pixels, now.pixels) else None


def _other_versions(first: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    changes = [
        f"{name} was {first[name]}, now {now[name]}"
        for name in first
        if now.get(name, first[name]) != first[name]
    ]
    return f" ({'; '.join(changes)})" if changes else ""
