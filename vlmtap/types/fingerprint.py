"""A short digest of everything in an engine that changes its numbers."""

import hashlib
import json

from vlmtap.types.engine_info import EngineInfo

FINGERPRINT_HEADER = "Vlmtap-Fingerprint"
"""A header of replies with features. It shows a client that a service came back with another model."""


def fingerprint(info: EngineInfo) -> str:
    """Digest the model's settings and files, its heads, and the edits that it applies by default."""
    edits = info.default_edit_settings.loaded()
    heads = info.catalog.head_digests | info.catalog.clamp_digests
    tensors = {name: hashlib.sha256(rows.tobytes()).hexdigest() for name, rows in edits.tensors.items()}
    facts = [info.identity, info.model_files, info.catalog.dtype, heads, edits.edits, tensors]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]
