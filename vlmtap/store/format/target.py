"""`ShardTarget`: a store's URL, manifest and lease token, which a job sends to its replicas."""

import io
import shutil
from dataclasses import dataclass
from typing import IO

from vlmtap.store.backends.base import Location, Upload
from vlmtap.store.backends.urls import open_location
from vlmtap.store.format.lease import is_held, lease_lost
from vlmtap.store.format.manifest import Manifest
from vlmtap.store.format.shards import SHARDS


@dataclass(frozen=True)
class ShardTarget:
    """Where a job writes its shards, with the lease token that allows it to."""

    url: str
    token: str
    manifest: Manifest
    prefix: str = SHARDS
    """The prefix of new shards' names."""

    @property
    def location(self) -> Location:
        return open_location(self.url)

    def check(self) -> None:
        """Raise StoreError unless the job still holds the lease, as seen from this machine."""
        if not is_held(self.location, self.token):
            raise lease_lost(self.url)

    def publish(self, upload: Upload, *, replace: bool = False) -> bool:
        """Publish an upload if the job still holds the lease.

        A new holder aborts all open uploads, so none can complete after a takeover that follows the check.
        """
        return upload.publish(replace=replace, guard=self.check)

    def copy_in(self, name: str, source: IO[bytes] | io.RawIOBase, *, replace: bool = False) -> None:
        upload = self.location.upload(name)
        try:
            shutil.copyfileobj(source, upload)
            self.publish(upload, replace=replace)
        finally:
            upload.discard()
