"""The messages between an engine replica and those who call it by Serve handle."""

from dataclasses import dataclass, field
from typing import Any, Literal

from vlmtap.taps.parser import DEFAULT_TAP
from vlmtap.types.catalog import Catalog
from vlmtap.types.embedding import EMBEDDING
from vlmtap.types.generation import GenerationConfig
from vlmtap.types.identity import ModelFiles
from vlmtap.types.settings import EditSettings


@dataclass(frozen=True)
class EngineInfo:
    catalog: Catalog
    """The points that this engine can deliver."""
    identity: dict[str, Any]
    """The model settings that change the numbers, as a store records them."""
    default_taps: tuple[str, ...]
    max_tokens: int
    """The longest prompt and output together."""
    can_generate: bool
    batch_size: int
    """How many requests one replica runs at once."""
    replicas: int
    """How many replicas there can be."""
    model_files: ModelFiles | None = None
    default_edit_settings: EditSettings = field(default_factory=EditSettings)
    generation: GenerationConfig = field(default_factory=GenerationConfig)

    @property
    def checked_taps(self) -> tuple[str, ...]:
        """What the engine tries as it starts, which it does even if its default embedding is refused."""
        refused = self.default_taps == (EMBEDDING,) and self.catalog.embedding is None
        return (DEFAULT_TAP,) if refused else self.default_taps


@dataclass(frozen=True)
class Limits:
    """Bounds on one request that can only be checked once its prompt is tokenised."""

    max_tokens: int | None = None
    max_feature_bytes: int | None = None
    max_tap_cost: float | None = None
    """The work of its taps' operations, as a multiple of running the longest prompt that is allowed."""


@dataclass(frozen=True)
class ImageView:
    """Where a picture's patches lie on it."""

    tile: Literal["first", "last"]
    """The tile that shows the whole picture, when there are several."""
    fit: Literal["stretch", "crop", "pad"]
    """That tile covers the picture, its centre square, or the square around it."""
