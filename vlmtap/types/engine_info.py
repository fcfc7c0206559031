"""What an engine reports about itself, and the limits that it applies to a request."""

from dataclasses import dataclass, field
from typing import Any, Literal

from vlmtap.errors import TooLargeError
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


def check_token_limit(prompt_tokens: int, image_tokens: int, max_new_tokens: int, most: int) -> None:
    """`image_tokens` are among the prompt's. An engine samples one token even if none is asked for."""
    new_tokens = max(max_new_tokens, 1)
    if prompt_tokens + new_tokens <= most:
        return
    fix = "shorten the request"
    if 2 * image_tokens > prompt_tokens:
        fix = (
            f"images fill {image_tokens} of them, so have the processor scale them down "
            "(for Qwen-VL, --processor-arg max_pixels=1000000)"
        )
    raise TooLargeError(
        f"{prompt_tokens} prompt tokens and {new_tokens} new ones are past the limit of "
        f"{most} tokens; {fix}, or raise the limit (engine argument max_model_len)"
    )
