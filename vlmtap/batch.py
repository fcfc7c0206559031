"""The messages between a job's feeders and an engine replica."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from vlmtap.errors import UnavailableError
from vlmtap.record import Failure
from vlmtap.request import Request

if TYPE_CHECKING:
    from vlmtap.store import ShardTarget


@dataclass(frozen=True)
class ShardBatch:
    """The requests whose records make up one shard."""

    target: "ShardTarget"
    requests: tuple[Request, ...]


@dataclass(frozen=True)
class Receipt:
    """What became of a batch. Each of its requests is stored or has failed."""

    stored: int = 0
    failures: tuple[Failure, ...] = ()

    def __add__(self, other: "Receipt") -> "Receipt":
        return Receipt(self.stored + other.stored, self.failures + other.failures)


class EngineCrashError(UnavailableError):
    """The engine was alive when the batch arrived and died while running it, so a row may be to blame."""
