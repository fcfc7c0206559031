"""Features on S3 or in a folder, as plain Parquet. docs/store.md describes the format."""

from vlmtap.store.failures import write_failures
from vlmtap.store.location import Location, StoredFile
from vlmtap.store.manifest import Manifest
from vlmtap.store.reader import Store, open_store
from vlmtap.store.session import Totals, WriteSession, check_writable
from vlmtap.store.shards import read_shard_ids
from vlmtap.store.target import ShardTarget
from vlmtap.store.urls import open_location
from vlmtap.store.writer import ShardWriter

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
