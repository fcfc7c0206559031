"""The metadata in a shard's Parquet footer: setting checksums, row digests and row group counts.

A shard without this metadata is accepted unchecked.
"""

import base64
import functools
import json
import zlib
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vlmtap.store.format.manifest import Manifest

_SETTINGS = b"vlmtap.settings"
_DIGESTS = b"vlmtap.digests"
_GROUPS = b"vlmtap.groups"

GroupCounts = list[tuple[int, int]]
"""For each row group, a `[rows, width]` tap's number of token rows and its `group_checksum`."""


def footer_metadata(
    manifest: Manifest, digests: Mapping[str, str], groups: Mapping[str, GroupCounts]
) -> dict[bytes, bytes]:
    written = {_SETTINGS: _setting_checksums(manifest), _DIGESTS: digests, _GROUPS: groups}
    return {key: _pack(dict(note)) for key, note in written.items()}


def footer_groups(shard: pq.ParquetFile, column: str) -> GroupCounts | None:
    groups = _unpack(_packed(shard, _GROUPS)).get(column, [])
    return groups if len(groups) == shard.num_row_groups else None


def row_digests(shard: pq.ParquetFile) -> dict[str, str]:
    """Return the `RowDigest` text of each row that has one, by id."""
    return _unpack(_packed(shard, _DIGESTS))


def footer_ids(shard: pq.ParquetFile) -> pa.Array | None:
    """Return the ids in row order from the footer, or None unless every row has a digest there."""
    ids = _keys(_packed(shard, _DIGESTS))
    return ids if len(ids) == shard.metadata.num_rows else None


# Look-ups often return to the same shard, and its footer may have 100,000 ids.
@functools.lru_cache(maxsize=8)
def _keys(packed: bytes | None) -> pa.Array:
    return pa.array(list(_unpack(packed)), pa.string())


def other_setting(shard: pq.ParquetFile, manifest: Manifest) -> str | None:
    """Return the name of a setting whose value in the shard's footer differs from the manifest's."""
    written, own = _unpack(_packed(shard, _SETTINGS)), _setting_checksums(manifest)
    return next((name for name in own if written.get(name, own[name]) != own[name]), None)


def _setting_checksums(manifest: Manifest) -> dict[str, int]:
    return {
        name: zlib.crc32(json.dumps(value, sort_keys=True).encode())
        for name, value in manifest.settings.items()
    }


def _pack(note: dict[str, Any]) -> bytes:
    """Encode a value for the footer. zlib adds a checksum, which Parquet footers lack."""
    return base64.b64encode(zlib.compress(json.dumps(note).encode()))


def _packed(shard: pq.ParquetFile, key: bytes) -> bytes | None:
    return (shard.metadata.metadata or {}).get(key)


def _unpack(packed: bytes | None) -> dict[str, Any]:
    try:
        return {} if packed is None else json.loads(zlib.decompress(base64.b64decode(packed)))
    except (ValueError, zlib.error) as error:
        raise pa.ArrowInvalid("its footer fails a checksum") from error  # `open_parquet` names the file
