"""What an engine reports about itself, and the limits that it applies to a request."""

from dataclasses import dataclass, field
from typing import Any, Literal

from vlmtap.errors import TooLargeError
from vlmtap.taps.parser import DEFAULT_TAP
from vlmtap.types.catalog import Catalog
from vlmtap.types.generation import GenerationConfig
from vlmtap.types.identity import ModelFiles
from vlmtap.types.recipe import EMBEDDING, SCORE
from vlmtap.types.settings import EditSettings


@dataclass(frozen=True)
class EngineInfo:
    """What clients and jobs need to know about an engine."""

    catalog: Catalog
    """The points that this engine can deliver."""
    identity: dict[str, Any]
    """The model settings that change the numbers, as a store records them."""
    default_taps: tuple[str, ...]
    max_tokens: int
    """The most tokens of one request, prompt and output together."""
    can_generate: bool
    batch_size: int
    """How many requests one replica runs at once."""
    replicas: int
    """The largest number of replicas that the service can have."""
    model_files: ModelFiles | None = None
    default_edit_settings: EditSettings = field(default_factory=EditSettings)
    generation: GenerationConfig = field(default_factory=GenerationConfig)

    @property
    def checked_taps(self) -> tuple[str, ...]:
        """The taps that the engine tests at start-up. If its default tap is refused, `final:last`."""
        refused = self.default_taps in ((EMBEDDING,), (SCORE,)) and self.catalog.recipe is None
        return (DEFAULT_TAP,) if refused else self.default_taps


@dataclass(frozen=True)
class Limits:
    """Bounds on one request that can only be checked once its prompt is tokenised."""

    max_tokens: int | None = None
    max_feature_bytes: int | None = None
    max_tap_cost: float | None = None
    """The most work for its taps and edits, as a multiple of running the longest allowed prompt."""


@dataclass(frozen=True)
class ImageView:
    """How the processor maps a picture to its grid of patches, for drawing features over the picture."""

    tile: Literal["first", "last"]
    """The tile that shows the whole picture, when there are several."""
    fit: Literal["stretch", "crop", "pad"]
    """Whether that tile covers the whole picture, its centre square, or a padded square around it."""


def check_token_limit(prompt_tokens: int, image_tokens: int, max_new_tokens: int, most: int) -> None:
    """Raise TooLargeError if a request exceeds `most` tokens.

    `prompt_tokens` includes `image_tokens`. vLLM samples one token even if none is asked for.
    """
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
