"""`Checkpoint`: the resolved model files that an engine loads."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vlmtap.actors.checkpoints.cache import Conversion, write_metadata, write_weights
from vlmtap.actors.checkpoints.fingerprint import FileFingerprint
from vlmtap.actors.checkpoints.source import ModelSource
from vlmtap.types.identity import ModelFiles
from vlmtap.types.recipe import EMBEDDING, Recipe


@dataclass(frozen=True)
class Pooler:
    """The embedding or the score that a checkpoint's authors define, if there is one."""

    recipe: Recipe | None = None
    heads: dict[str, str] = field(default_factory=dict)
    """The path of each head that the recipe's tap names."""
    files: tuple[tuple[ModelSource, str], ...] = ()
    """Those heads' files, which each node downloads for itself."""
    writers: tuple[Callable[[], None], ...] = ()
    """Functions that write the heads that have no file of their own into a node's cache."""
    refusal: str | None = None
    """Why vlmtap cannot compute `refused_point`, which the checkpoint defines, if it cannot."""
    refused_point: str = EMBEDDING


@dataclass(frozen=True)
class Checkpoint:
    """Where to load a model from, what identifies it, and how to convert it if that is needed."""

    path: str
    """A hub name or an absolute folder from which transformers and vLLM load."""
    revision: str | None
    """The hub commit to load `path` at, or None for a folder."""
    identity: dict[str, Any]
    """The values that identify the model. A store compares them before it resumes."""
    suppress_tokens: tuple[int, ...] = ()
    """Ids that a conversion added to the vocabulary, which the original model could not generate."""
    conversion: Conversion | None = None
    sources: dict[str, FileFingerprint] = field(default_factory=dict)
    """Fingerprints of the local files at planning time, by setting. A hub commit needs none."""
    checks_weights: bool = True
    needs_head: bool = True
    """Whether an output head that cannot be loaded stops the engine, or only the requests that read it."""
    pooler: Pooler = field(default_factory=Pooler)

    @property
    def files(self) -> ModelFiles:
        return {setting: files.digests for setting, files in self.sources.items()}

    def check_unchanged(self) -> None:
        """Raise UsageError, naming the file, if a local file has changed since planning."""
        for files in self.sources.values():
            files.check_unchanged()

    def materialise(self) -> str | None:
        """Download or convert what this machine needs to load `path`, and check the weights.

        Return the reason why the output head is unusable, or None if it is fine.
        """
        from vlmtap.actors.checkpoints.completeness import check_weights

        self.check_unchanged()
        for source, name in self.pooler.files:
            source.file(name)
        for write in self.pooler.writers:
            write()
        if self.conversion is not None:
            write_metadata(self.conversion, Path(self.path), self.check_unchanged)
            write_weights(self.conversion, Path(self.path), self.check_unchanged)
        return (
            check_weights(ModelSource(self.path, self.revision), self.needs_head)
            if self.checks_weights
            else None
        )
