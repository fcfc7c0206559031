"""The messages between a job's feeders and an engine replica."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from vlmtap.errors import UnavailableError
from vlmtap.types.record import Failure
from vlmtap.types.request import Request

if TYPE_CHECKING:
    from vlmtap.store import ShardTarget

CALLS_PER_REPLICA = 4
"""The batches that a job keeps in flight for each replica: one runs while the others arrive."""
SHARD_BYTES = 256 << 20
SHARD_SECONDS = 120
"""A shard is closed at either limit, so a kill loses no more work than this."""


@dataclass(frozen=True)
class ShardBatch:
    """The requests whose records make up one shard, or several if they pass those limits."""

    target: "ShardTarget"
    requests: tuple[Request, ...]
    divisible: bool = True
    """Whether the batch may be split into shards. If not, it is stored whole or not at all."""


@dataclass(frozen=True)
class Activity:
    """What one replica is doing for a job."""

    rows: int
    """The number of finished rows in batches that are still running."""
    waits_for: str


@dataclass(frozen=True)
class BatchResult:
    """The result of a batch. Each of its requests is stored or has failed."""

    stored: int = 0
    failures: tuple[Failure, ...] = ()

    def __add__(self, other: "BatchResult") -> "BatchResult":
        return BatchResult(self.stored + other.stored, self.failures + other.failures)


class EngineCrashError(UnavailableError):
    """The engine was alive when the batch arrived and died while running it, so a row may be to blame."""
