"""The checkpoint that an engine loads."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Checkpoint:
    path: str
    """A hub name or an absolute folder from which transformers and vLLM load."""
    revision: str | None
    """To pass along with `path`."""
    identity: dict[str, Any]
    """What a store compares before it resumes."""

    def materialise(self) -> None:
        """Make `path` loadable, weights included, on this machine."""
