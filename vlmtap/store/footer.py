"""What a shard's footer says beside its schema. A shard without these notes is taken on trust."""

import base64
import json
import zlib
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vlmtap.store.manifest import Manifest

_SETTINGS = b"vlmtap.settings"
_DIGESTS = b"vlmtap.digests"


def notes(manifest: Manifest, digests: Mapping[str, str]) -> dict[bytes, bytes]:
    return {_SETTINGS: _pack(_setting_checksums(manifest)), _DIGESTS: _pack(dict(digests))}


def row_digests(shard: pq.ParquetFile) -> dict[str, str]:
    """By id, the digest of the corpus's row that a job stored."""
    return _unpack(shard, _DIGESTS)


def other_setting(shard: pq.ParquetFile, manifest: Manifest) -> str | None:
    """The name of a setting that had another value in the store that the shard was written for."""
    written, own = _unpack(shard, _SETTINGS), _setting_checksums(manifest)
    return next((name for name in own if written.get(name, own[name]) != own[name]), None)


def _setting_checksums(manifest: Manifest) -> dict[str, int]:
    return {
        name: zlib.crc32(json.dumps(value, sort_keys=True).encode())
        for name, value in manifest.settings.items()
    }


def _pack(note: dict[str, Any]) -> bytes:
    """zlib brings a checksum, which a footer lacks."""
    return base64.b64encode(zlib.compress(json.dumps(note).encode()))


def _unpack(shard: pq.ParquetFile, key: bytes) -> dict[str, Any]:
    packed = (shard.metadata.metadata or {}).get(key)
    try:
        return {} if packed is None else json.loads(zlib.decompress(base64.b64decode(packed)))
    except (ValueError, zlib.error) as error:
        raise pa.ArrowInvalid("its footer fails a checksum") from error  # `open_parquet` names the file
