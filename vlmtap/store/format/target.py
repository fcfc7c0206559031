"""A job's right to write, in a form that travels to its replicas."""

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
    url: str
    token: str
    manifest: Manifest
    prefix: str = SHARDS
    """How the names of new shards begin."""

    @property
    def location(self) -> Location:
        return open_location(self.url)

    def check(self) -> None:
        """Raise StoreError unless the job still holds the lease, as seen from this machine."""
        if not is_held(self.location, self.token):
            raise lease_lost(self.url)

    def publish(self, upload: Upload, *, replace: bool = False) -> bool:
        """Publish under the lease. A new holder ends all uploads, so none slips in after the check."""
        return upload.publish(replace=replace, guard=self.check)

    def copy_in(self, name: str, source: IO[bytes] | io.RawIOBase, *, replace: bool = False) -> None:
        upload = self.location.upload(name)
        try:
            shutil.copyfileobj(source, upload)
            self.publish(upload, replace=replace)
        finally:
            upload.discard()
