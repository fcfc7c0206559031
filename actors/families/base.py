"""What vlmtap needs to know of a model. A family overrides only what differs."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import PIL.Image
import torch

from vlmtap.actors.families.layout import ImageLayout, tiled, unplaced
from vlmtap.actors.families.table import DecoderTable, Site
from vlmtap.errors import BadRequestError
from vlmtap.types.request import Embeddings
from vlmtap.types.settings import FrameSettings

EMBEDDINGS_INPUT = "vlmtap_embeddings"
FEATURES_INPUT = "vlmtap_features"


@dataclass(frozen=True)
class ImageInput:
    """One image, ready for the engine."""

    inputs: dict[str, torch.Tensor]
    """Its share of the arguments of the model's `embed_multimodal`."""
    text: str
    """What replaces its placeholder in the prompt."""
    layout: ImageLayout
    source: str | None = None
    """Names all that its inputs were made from, which spares hashing them."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.inputs.values())

    @cached_property
    def digest(self) -> str:
        """Its name in the engine's caches."""
        digest = hashlib.sha256(repr(self.source).encode())
        for name, tensor in self.inputs.items():
            digest.update(f"{name}{tensor.dtype}{tensor.shape}".encode())
            if self.source is None:
                digest.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()


@dataclass(frozen=True)
class Paths:
    """One module's path in vLLM's model, and its paths in transformers'."""

    engine: str
    transformers: tuple[str, ...]

    @property
    def spellings(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([self.engine, *self.transformers]))


class Family:
    """The generic path: the decoder's points, for any model that vLLM runs."""

    architectures: ClassVar[tuple[str, ...]] = ()
    decoder = Paths("model", ("model",))
    """The module that holds `layers` and `norm`. It names modules; the engine finds it by its shape."""
    table: DecoderTable
    """`find_family` sets it, by the text config."""
    engine_args: ClassVar[dict[str, Any]] = {}
    """vLLM's arguments, where its defaults would not give transformers' model."""

    def __init__(self, config: Any) -> None:
        self.config = config
        self.text_config = config.get_text_config()

    @property
    def takes_images(self) -> bool:
        return self.text_config is not self.config

    @property
    def vision_blocks(self) -> int:
        return 0

    @property
    def first_stage_blocks(self) -> int:
        """How many decoder blocks the first of several pipeline stages must hold."""
        return 1

    @property
    def two_way_blocks(self) -> Sequence[int]:
        """The decoder's blocks in which an image's tokens also attend to its later ones."""
        return ()

    def check(self, tensor_parallel: int) -> None:
        """Raise a UsageError if this checkpoint cannot be run exactly on so many ranks."""

    def vision_blocks_for(self, tapped: int) -> int:
        """How many tower blocks the engine builds when taps reach the first `tapped` of them."""
        return self.vision_blocks

    def loading(self, vision_blocks: int) -> AbstractContextManager[object]:
        """A context around vLLM's loading of the model, with so many tower blocks."""
        return nullcontext()

    def engine_weight(self, name: str, weight: torch.Tensor) -> tuple[str, torch.Tensor]:
        """A checkpoint's tensor as vLLM expects it, whichever release of transformers saved it."""
        return name, weight


class VisionFamily(Family):
    """A tower, a projector and a decoder. The defaults are those of transformers' usual layout."""

    decoder = Paths("language_model.model", ("model.language_model", "language_model"))
    tower_blocks: Paths
    projector = Paths("multi_modal_projector", ("model.multi_modal_projector", "multi_modal_projector"))
    block_parts: ClassVar[dict[str, str]] = {
        "norm1": "layer_norm1",
        "attn": "self_attn",
        "norm2": "layer_norm2",
        "mlp": "mlp",
    }
    stacked_inputs: ClassVar[tuple[str, ...]] = ()
    """Inputs that gain a batch dimension. The others are concatenated along their first."""
    host_inputs: ClassVar[tuple[str, ...]] = ()
    """Stacked inputs that stay off the GPU."""
    takes_video: ClassVar[bool] = False
    default_framing: ClassVar[FrameSettings] = FrameSettings()
    """What its authors sample from a video, for when neither the request nor the checkpoint says."""

    @property
    def vision_blocks(self) -> int:
        return self.config.vision_config.num_hidden_layers

    @property
    def vision_width(self) -> int:
        return self.config.vision_config.hidden_size

    @property
    def vision_heads(self) -> int | None:
        return self.config.vision_config.num_attention_heads

    @property
    def embeds_width(self) -> int:
        return self.text_config.hidden_size

    def tower_sites(self) -> dict[str, Site]:
        """The points before the decoder. Paths start at the model."""
        sites, stack = {}, self.tower_blocks
        parts = {"": "", **{f".{part}": f".{module}" for part, module in self.block_parts.items()}}
        for index in range(self.vision_blocks):
            for part, module in parts.items():
                paths = tuple(f"{blocks}.{index}{module}" for blocks in stack.spellings)
                sites[f"vision.{index}{part}"] = Site(
                    paths[0], self.vision_width, paths=paths, listed=not part, editable=True
                )
        projector = Site(
            self.projector.engine, self.text_config.hidden_size, paths=self.projector.spellings, editable=True
        )
        return sites | {"projector": projector, "image_embeds": Site(None, self.embeds_width)}

    def engine_weight(self, name: str, weight: torch.Tensor) -> tuple[str, torch.Tensor]:
        """transformers 5 saves CLIP and SigLIP towers without their `vision_model` level."""
        level = "vision_tower.vision_model."
        if self.tower_blocks.engine.startswith(level) and level not in name:
            name = name.replace("vision_tower.", level, 1)
        return name, weight

    def filled_token(self, processor: Any) -> str:
        """The token that each row of an image takes the place of."""
        return processor.image_token

    def before_processor(self, picture: PIL.Image.Image) -> PIL.Image.Image:
        """Preprocessing that the checkpoint's processor does not do."""
        return picture

    def split(self, processor: Any, batch: Any, texts: list[str]) -> list[ImageInput]:
        """Share out the processor's output for one request's images, given the text it made for each."""
        raise NotImplementedError

    def resize_frame(
        self, scaler: Any, frame: torch.Tensor, count: int, options: dict[str, Any]
    ) -> torch.Tensor:
        """One `[1, 1, 3, height, width]` frame, as the video processor resizes it among `count` frames.

        `options` are the processor's own settings, with the user's arguments applied.
        """
        return scaler.resize(frame, size=options["size"], resample=options["resample"])

    def split_video(self, processor: Any, batch: Any) -> list[ImageInput]:
        """The processor's output for one video, as an image of one tile for each frame."""
        raise NotImplementedError

    def video_offsets(self, batch: Any) -> np.ndarray | None:
        """`[3, rows]` rotary positions from the video's start, or None for those of so many images."""
        return None

    def from_embeddings(self, processor: Any, image: Embeddings) -> ImageInput:
        rows, width = image.values.shape
        if image.stage == "before_projector" or width != self.embeds_width:
            raise BadRequestError(
                f"this model takes image embeddings from after its projector, {self.embeds_width} wide; "
                f"these are {width} wide"
                + (" and from before it" if image.stage == "before_projector" else "")
            )
        if image.grid is not None and (min(image.grid) < 1 or image.grid[0] * image.grid[1] != rows):
            raise BadRequestError(f"a grid of {image.grid} does not hold the {rows} rows of these embeddings")
        patches = tiled(1, *image.grid) if image.grid else unplaced(rows)
        layout = ImageLayout({"image_embeds": patches})
        return ImageInput({EMBEDDINGS_INPUT: image.values}, processor.image_token * rows, layout)

    def encode(
        self, embed: Callable[..., Sequence[torch.Tensor]], inputs: dict[str, Any]
    ) -> Sequence[torch.Tensor]:
        """Each image's rows, from the model's `embed_multimodal`. The tower must see the images in order."""
        return embed(**inputs)

    def project(self, model: torch.nn.Module, features: torch.Tensor) -> torch.Tensor:
        """The decoder's rows for one image's features from before the projector."""
        return model.get_submodule(self.projector.engine)(features)
