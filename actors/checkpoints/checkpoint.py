"""The checkpoint that an engine loads."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vlmtap.actors.checkpoints.cache import Conversion, write_metadata, write_weights
from vlmtap.actors.checkpoints.completeness import check_weights
from vlmtap.actors.checkpoints.fingerprint import FileFingerprint
from vlmtap.actors.checkpoints.source import ModelSource
from vlmtap.types.embedding import EmbeddingRecipe
from vlmtap.types.identity import ModelFiles


@dataclass(frozen=True)
class Embedder:
    """The checkpoint's own embedding, if it defines one."""

    recipe: EmbeddingRecipe | None = None
    heads: dict[str, str] = field(default_factory=dict)
    """The path of each head that the recipe's tap names."""
    files: tuple[tuple[ModelSource, str], ...] = ()
    """Those heads' files, which each node downloads for itself."""
    refusal: str | None = None
    """Why an embedding that it defines cannot be made."""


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
    sources: dict[str, FileFingerprint] = field(default_factory=dict)
    """The local files as planning found them, by the setting that names them. A hub's commit needs none."""
    checks_weights: bool = True
    needs_head: bool = True
    """Whether an output head that cannot be loaded stops the engine, or only the requests that read it."""
    embedder: Embedder = field(default_factory=Embedder)

    @property
    def files(self) -> ModelFiles:
        return {setting: files.digests for setting, files in self.sources.items()}

    def check_unchanged(self) -> None:
        """Raise UsageError, naming the file, unless this machine has the files that were planned with."""
        for files in self.sources.values():
            files.check_unchanged()

    def materialise(self) -> str | None:
        """Make `path` loadable on this machine. Returns why its output head is of no use, if it is not."""
        self.check_unchanged()
        for source, name in self.embedder.files:
            source.file(name)
        if self.conversion is not None:
            write_metadata(self.conversion, Path(self.path), self.check_unchanged)
            write_weights(self.conversion, Path(self.path), self.check_unchanged)
        return (
            check_weights(ModelSource(self.path, self.revision), self.needs_head)
            if self.checks_weights
            else None
        )
