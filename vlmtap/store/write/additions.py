"""Writes taps that are added to a store later. Each set is a store of its own under `_added/`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from vlmtap.errors import UsageError
from vlmtap.store.format.failures import write_failures
from vlmtap.store.format.index import StoreContents, find_contents
from vlmtap.store.format.manifest import Manifest
from vlmtap.store.read.added_rows import ADDED, read_additions, token_mismatches
from vlmtap.store.read.shard_set import ShardSet
from vlmtap.store.write.session import WriteSession, refuse_differences
from vlmtap.store.write.writer import remove_rows
from vlmtap.types.record import Column, Failure

_OF_THE_TAPS = ("taps", "heads")
"""The settings in which added taps may differ from their store."""
_LONGEST_NAME = 100


class AdditionSession(WriteSession):
    """A write session for added taps.

    `store` is the main store's session, whose lease keeps its rows from changing meanwhile.
    """

    def __init__(self, store: WriteSession, manifest: Manifest) -> None:
        self.store, target = store, store.target
        _check_settings(target.url, target.manifest, manifest)
        _check_columns(target.url, target.manifest, manifest.columns)
        store.record_addition(name := min(column.name for column in manifest.columns)[:_LONGEST_NAME])
        self.folder = f"{ADDED}{name}"
        super().__init__(f"{target.url}/{self.folder}", manifest)

    def check(self) -> None:
        self.store.check()
        super().check()

    def _vet(self, contents: StoreContents) -> StoreContents:
        """Remove and report added rows whose tokens differ from the stored row's.

        Their positions would refer to other tokens. For a store without digests, this is the only check.
        """
        target, store = self.target, self.store.target
        strays: dict[str, set[str]] = defaultdict(set)
        added, stored = (ShardSet(one.url, one.manifest, partial=True) for one in (target, store))
        for row_id, shard, same_prompt in token_mismatches(added, stored):
            strays[shard].add(row_id)
            self.rejected.append(_rejection(row_id, same_prompt))
        if not strays:
            return contents
        write_failures(target, self.rejected)
        for name, ids in strays.items():
            remove_rows(target, name, ids)
        return find_contents(self._location, self._manifest, contents.index)


def _rejection(row_id: str, same_prompt: bool) -> Failure:
    if same_prompt:
        return Failure(row_id, "capture", "the model generated other tokens than those that the store holds")
    return Failure(
        row_id, "request", "its prompt has other tokens than the stored row; the corpus has changed"
    )


def _check_settings(url: str, store: Manifest, added: Manifest) -> None:
    settings = {name: value for name, value in added.settings.items() if name not in _OF_THE_TAPS}
    settings |= {name: value for name, value in store.settings.items() if name in _OF_THE_TAPS}
    refuse_differences(url, store, replace(added, settings=settings, columns=store.columns))


def _check_columns(url: str, store: Manifest, columns: Sequence[Column]) -> None:
    """Refuse column names that are taken. Exactly the columns of an earlier addition resume it."""
    names = {column.name.lower() for column in columns}
    earlier = [addition.manifest.columns for addition in read_additions(url, store)]
    for taken in (store.columns, *(own for own in earlier if set(own) != set(columns))):
        for column in taken:
            if column.name.lower() in names:
                resuming = (
                    "" if taken is store.columns else f", or to resume, all that came with {column.name}"
                )
                raise UsageError(
                    f"{url} already has a column {column.name!r} ({column.tap}); "
                    f"with --add-taps name only new taps{resuming}"
                )
