"""Parses the `NAME@` of `s3://NAME@bucket/prefix`, which selects the credentials for a bucket.

It is part of the address so that it reaches every process that the address does. It holds no secret.
"""

import re
from dataclasses import dataclass

from vlmtap.errors import UsageError

_ANONYMOUS, _REQUESTER_PAYS = "anonymous", "requester-pays"


@dataclass(frozen=True)
class S3Identity:
    profile: str | None = None
    """None for the standard AWS settings."""
    anonymous: bool = False
    requester_pays: bool = False


def split_bucket(authority: str) -> tuple[S3Identity, str]:
    name, at, bucket = authority.rpartition("@")
    words = set(name.split("+")) if at else set()
    profiles = words - {_ANONYMOUS, _REQUESTER_PAYS}
    if len(profiles) > 1 or not all(re.fullmatch(r"[\w.-]+", word) for word in profiles):
        # The text is not repeated, since it may hold a key.
        raise UsageError(
            f"before the @ of an S3 address, write a profile's name, {_ANONYMOUS} or "
            f"PROFILE+{_REQUESTER_PAYS}; keys belong in a profile"
        )
    if {_ANONYMOUS, _REQUESTER_PAYS} <= words:
        raise UsageError(f"an {_ANONYMOUS} request cannot pay; write s3://{_REQUESTER_PAYS}@{bucket}")
    return S3Identity(next(iter(profiles), None), _ANONYMOUS in words, _REQUESTER_PAYS in words), bucket
