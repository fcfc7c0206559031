"""A write session: takes a store's lease, checks its manifest, and rebuilds its index at the end."""

import io
import logging
import os
from dataclasses import dataclass, replace
from typing import Self

from vlmtap.errors import StoreError, UsageError
from vlmtap.store.backends.base import UPLOADS, Location
from vlmtap.store.backends.urls import SHORT_RETRY_SECONDS, open_location
from vlmtap.store.format.failures import ERRORS, mark_unreconciled, reconcile_failures
from vlmtap.store.format.index import INDEX, StoreContents, find_contents, read_index
from vlmtap.store.format.lease import LEASES, Lease
from vlmtap.store.format.manifest import MANIFEST, Manifest, read_manifest
from vlmtap.store.format.moves import MOVES
from vlmtap.store.format.parquet import list_parquet
from vlmtap.store.format.shards import REPLACEMENTS, SHARDS
from vlmtap.store.format.target import ShardTarget
from vlmtap.store.write.writer import remove_rows
from vlmtap.types.record import Failure

_UPLOADED = (SHARDS, REPLACEMENTS, ERRORS, INDEX, MOVES, MANIFEST)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Totals:
    """The numbers of rows in the whole store, including those of earlier jobs."""

    stored: int
    failed: int


def check_writable(url: str | os.PathLike[str]) -> None:
    """Raise UsageError, within seconds, unless a store can be made or continued at `url`."""
    location = open_location(url, SHORT_RETRY_SECONDS)
    try:
        location.try_write()
        _existing_manifest(location)
    except StoreError as error:
        raise UsageError(str(error)) from None


def _existing_manifest(location: Location) -> Manifest | None:
    if manifest := read_manifest(location):
        return manifest
    for entry in location.list():
        if not entry.name.startswith((".", LEASES, UPLOADS, MANIFEST)):
            raise UsageError(
                f"{location.url} is not a vlmtap store, and holds other files such as {entry.name!r}; "
                "give a new or empty folder"
            )
    return None


class WriteSession:
    """Entering takes the lease and checks the manifest. Leaving releases the lease."""

    def __init__(self, url: str | os.PathLike[str], manifest: Manifest) -> None:
        self._location = open_location(url)
        self._manifest = manifest
        self.rejected: list[Failure] = []
        """The rows that `finish` found wrong and took out again."""

    def __enter__(self) -> Self:
        self._matching_manifest()  # refuse before writing or waiting for anything
        self._lease = Lease(self._location)
        try:
            self._location.clean(_UPLOADED)
            stored = self._matching_manifest()
            if stored is not None:
                # The stored manifest fixes the order of the columns. An older one lacks the architecture,
                # which the export for speculators needs.
                architecture = stored.architecture or self._manifest.architecture
                self._manifest = replace(stored, architecture=architecture)
            if self._manifest != stored:
                self.target.copy_in(
                    MANIFEST, io.BytesIO(self._manifest.to_json()), replace=stored is not None
                )
        except BaseException:
            self._lease.release()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._lease.release()

    @property
    def target(self) -> ShardTarget:
        """The target for shard writers. It is valid until `finish` or the end of the session."""
        return ShardTarget(self._location.url, self._lease.token, self._manifest)

    def check(self) -> None:
        """Raise StoreError if the lease is lost. This does not block."""
        self._lease.check()

    def shards(self, prefix: str = SHARDS) -> list[str]:
        return [shard.name for shard in list_parquet(self._location, prefix)]

    def begin(self) -> None:
        """Show readers that the store is unfinished, until `finish`, even if no row gets stored."""
        mark_unreconciled(self.target)

    def shut_out_writers(self) -> None:
        """Invalidate every earlier `target`, since a call that timed out may still be writing."""
        self._lease.rotate()
        self._location.clean(_UPLOADED)

    def record_addition(self, name: str) -> None:
        if name not in self._manifest.added:
            self._manifest = replace(self._manifest, added=(*self._manifest.added, name))
            self.target.copy_in(MANIFEST, io.BytesIO(self._manifest.to_json()), replace=True)

    def finish(self) -> Totals:
        """Leave every id once, in a shard or under `_errors/`. Dying at any point loses no row."""
        self.shut_out_writers()
        target, stored_index = self.target, read_index(self._location, check_pages=True)
        contents = find_contents(self._location, self._manifest, stored_index)
        if contents.lost:
            logger.warning("%s, and this job did not store them again", contents.describe_loss(target.url))
        if contents.duplicates:
            for name, ids in contents.duplicates.items():
                remove_rows(target, name, ids)
            contents = find_contents(self._location, self._manifest, contents.index)
        if contents.duplicates:
            raise StoreError(f"something else is changing {target.url}; stop it and run the job again")
        if contents.index is not stored_index:
            contents = self._vet(contents)
        if (index := contents.index) is not stored_index:
            index.file.seek(0)
            target.copy_in(INDEX, index.file, replace=True)
        return Totals(stored=len(index), failed=reconcile_failures(target, index))

    def _vet(self, contents: StoreContents) -> StoreContents:
        """Lets a subclass check and remove new rows before they enter the index."""
        return contents

    def _matching_manifest(self) -> Manifest | None:
        stored = _existing_manifest(self._location)
        if stored is not None:
            refuse_differences(self._location.url, stored, self._manifest)
        return stored


def refuse_differences(url: str, stored: Manifest, job: Manifest) -> None:
    if explanations := job.explanations(stored):
        raise UsageError(f"{url} cannot be continued: {'. Also, '.join(explanations)}")
    if differences := job.differences(stored):
        more = f" (and {len(differences) - 4} more)" if len(differences) > 4 else ""
        has_new_taps = not set(job.columns) <= set(stored.columns) and "written_by" not in stored.settings
        raise UsageError(
            f"{url} was written with other settings: {'; '.join(differences[:4])}{more}. "
            "Use the same settings, or another output"
            + "; --add-taps adds new taps to a store"
            * has_new_taps
        )
