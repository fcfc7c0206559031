"""The checkpoint that an engine loads."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlmtap.actors.checkpoints.cache import Conversion, write_metadata, write_weights


@dataclass(frozen=True)
class Checkpoint:
    path: str
    """A hub name or an absolute folder from which transformers and vLLM load."""
    revision: str | None
    """To pass along with `path`."""
    identity: dict[str, Any]
    """What a store compares before it resumes."""
    suppress_tokens: tuple[int, ...] = ()
    """Ids that a conversion added to the vocabulary, which the original model could not generate."""
    conversion: Conversion | None = None

    def materialise(self) -> None:
        """Make `path` loadable, weights included, on this machine."""
        if self.conversion is not None:
            write_metadata(self.conversion, Path(self.path))
            write_weights(self.conversion, Path(self.path))
