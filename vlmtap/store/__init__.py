"""Features on S3 or in a folder, as plain Parquet. docs/reference/store.md describes the format."""

from vlmtap.store.backends.base import Location, StoredFile
from vlmtap.store.backends.urls import open_location
from vlmtap.store.format.failures import write_failures
from vlmtap.store.format.manifest import Manifest
from vlmtap.store.format.shards import read_shard_ids
from vlmtap.store.format.target import ShardTarget
from vlmtap.store.read.store import Store, open_store
from vlmtap.store.write.session import Totals, WriteSession, check_writable
from vlmtap.store.write.writer import ShardWriter

__all__ = [
    "Location",
    "Manifest",
    "ShardTarget",
    "ShardWriter",
    "Store",
    "StoredFile",
    "Totals",
    "WriteSession",
    "check_writable",
    "open_location",
    "open_store",
    "read_shard_ids",
    "write_failures",
]
