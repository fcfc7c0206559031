"""The base classes that describe an architecture. A subclass overrides only what differs."""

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
from vlmtap.actors.families.regions import WHOLE, Resizing
from vlmtap.actors.families.table import DecoderTable, Site
from vlmtap.actors.families.tower_attention import ReadTowerAttention
from vlmtap.errors import BadRequestError
from vlmtap.types.request import Embeddings
from vlmtap.types.settings import FrameSettings

EMBEDDINGS_INPUT = "vlmtap_embeddings"
FEATURES_INPUT = "vlmtap_features"


@dataclass(frozen=True)
class ImageInput:
    """One preprocessed image: its tensors, its text in the prompt and its patch layout."""

    inputs: dict[str, torch.Tensor]
    """This image's part of the keyword arguments of the model's `embed_multimodal`."""
    text: str
    """The text that replaces the image's placeholder in the prompt."""
    layout: ImageLayout
    source: str | None = None
    """A string that identifies everything `inputs` was made from. If set, it is hashed in their place."""
    picture_size: tuple[int, int] | None = None
    """The width and height of the picture that the processor was given. None for embeddings and video."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.inputs.values())

    @cached_property
    def digest(self) -> str:
        """The image's key in vLLM's encoder cache and prefix cache."""
        digest = hashlib.sha256(repr(self.source).encode())
        for name, tensor in self.inputs.items():
            digest.update(f"{name}{tensor.dtype}{tensor.shape}".encode())
            if self.source is None:
                digest.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()


@dataclass(frozen=True)
class Paths:
    """One module's path in vLLM's model, and the paths that it may have in transformers' model."""

    engine: str
    transformers: tuple[str, ...]

    @property
    def spellings(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([self.engine, *self.transformers]))


class Family:
    """Describes an architecture. This base class offers the decoder's points for any model in vLLM."""

    architectures: ClassVar[tuple[str, ...]] = ()
    decoder = Paths("model", ("model",))
    """The module that holds `layers` and `norm`.

    These paths only name points. The engine finds the decoder by its structure.
    """
    table: DecoderTable
    """The decoder's points. `find_family` chooses the table by the text config's `model_type`."""
    engine_args: ClassVar[dict[str, Any]] = {}
    """Extra arguments for vLLM, where its defaults would give another model than transformers does."""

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
        """The decoder blocks with bidirectional attention among the tokens of an image."""
        return ()

    def check(self, tensor_parallel: int) -> None:
        """Raise a UsageError if this checkpoint cannot run exactly on `tensor_parallel` ranks."""

    def vision_blocks_for(self, tapped: int) -> int:
        """How many tower blocks the engine builds when taps reach the first `tapped` of them."""
        return self.vision_blocks

    def loading(self, vision_blocks: int) -> AbstractContextManager[object]:
        """Return a context manager that is active while vLLM loads the model with `vision_blocks` blocks."""
        return nullcontext()

    def engine_weight(self, name: str, weight: torch.Tensor) -> tuple[str, torch.Tensor]:
        """Convert a checkpoint's tensor to the name and layout that vLLM expects.

        Both can depend on the release of transformers that saved it.
        """
        return name, weight


class VisionFamily(Family):
    """A model with a tower, a projector and a decoder. The defaults fit transformers' usual layout."""

    decoder = Paths("language_model.model", ("model.language_model", "language_model"))
    tower_blocks: Paths
    projector = Paths("multi_modal_projector", ("model.multi_modal_projector", "multi_modal_projector"))
    block_parts: ClassVar[dict[str, str]] = {
        "norm1": "layer_norm1",
        "attn": "self_attn",
        "norm2": "layer_norm2",
        "mlp": "mlp",
    }
    tower_attention: ClassVar[tuple[str, ReadTowerAttention] | None] = None
    """For `vision.N.attention`: the module in a block whose arguments give it, and how to read them."""
    splits_tower_heads: ClassVar[bool] = True
    """Whether vLLM splits the tower's attention heads over tensor-parallel ranks."""
    stacked_inputs: ClassVar[tuple[str, ...]] = ()
    """Inputs that are batched by stacking. The others are concatenated along dimension 0."""
    host_inputs: ClassVar[tuple[str, ...]] = ()
    """The stacked inputs that stay on the CPU."""
    keeps_whole_picture: ClassVar[bool] = False
    """The processor only resizes a picture. If it crops, pads or tiles it, override `tile_regions`."""
    takes_video: ClassVar[bool] = False
    default_framing: ClassVar[FrameSettings] = FrameSettings()
    """The authors' frame sampling for video, used if neither the request nor the checkpoint sets one."""

    @property
    def vision_blocks(self) -> int:
        return self.config.vision_config.num_hidden_layers

    @property
    def vision_width(self) -> int:
        return self.config.vision_config.hidden_size

    @property
    def vision_heads(self) -> int:
        return self.config.vision_config.num_attention_heads

    @property
    def embeds_width(self) -> int:
        return self.text_config.hidden_size

    def tower_sites(self) -> dict[str, Site]:
        """Return the points before the decoder, by name. Module paths are relative to the whole model."""
        sites, stack = {}, self.tower_blocks
        parts = {"": "", **{f".{part}": f".{module}" for part, module in self.block_parts.items()}}
        for index in range(self.vision_blocks):
            for part, module in parts.items():
                paths = tuple(f"{blocks}.{index}{module}" for blocks in stack.spellings)
                sites[f"vision.{index}{part}"] = Site(paths[0], self.vision_width, paths=paths, editable=True)
            if self.tower_attention:
                module, read = self.tower_attention
                sites[f"vision.{index}.attention"] = Site(
                    f"{stack.engine}.{index}.{module}",
                    self.vision_heads,
                    units=self.vision_heads if self.splits_tower_heads else 1,
                    head_size=1,
                    tower_attention=read,
                )
        projector = Site(
            self.projector.engine, self.text_config.hidden_size, paths=self.projector.spellings, editable=True
        )
        return sites | {"projector": projector, "image_embeds": Site(None, self.embeds_width)}

    def engine_weight(self, name: str, weight: torch.Tensor) -> tuple[str, torch.Tensor]:
        """Restore the `vision_model` level, which transformers 5 omits from CLIP and SigLIP towers."""
        level = "vision_tower.vision_model."
        if self.tower_blocks.engine.startswith(level) and level not in name:
            name = name.replace("vision_tower.", level, 1)
        return name, weight

    def filled_token(self, processor: Any) -> str:
        """Return the placeholder token whose positions the image's embeddings fill."""
        return processor.image_token

    def before_processor(self, picture: PIL.Image.Image) -> PIL.Image.Image:
        """Apply any preprocessing that the model needs and the checkpoint's processor does not do."""
        return picture

    def split(self, processor: Any, batch: Any, texts: list[str]) -> list[ImageInput]:
        """Split the processor's output for one request into one `ImageInput` for each image.

        `texts` holds the text into which the processor expanded each image's placeholder.
        """
        raise NotImplementedError

    def tile_regions(self, resizing: Resizing) -> np.ndarray:
        """Return `[tiles, 4]`: the part of the picture that each tile shows, which `box[...]` needs."""
        if not self.keeps_whole_picture or resizing.options.get("do_center_crop"):
            raise resizing.unknown()
        return WHOLE

    @property
    def tile_coverage(self) -> float:
        """The share of a tile's side that its patches cover. A tower drops the pixels that are left over."""
        return 1.0

    def resize_frame(
        self, scaler: Any, frame: torch.Tensor, count: int, options: dict[str, Any]
    ) -> torch.Tensor:
        """Resize one `[1, 1, 3, height, width]` frame as the processor would in a video of `count` frames.

        `scaler` is the video processor, and `options` are its settings with the user's arguments applied.
        """
        return scaler.resize(frame, size=options["size"], resample=options["resample"])

    def split_video(self, processor: Any, batch: Any) -> list[ImageInput]:
        """Split the processor's output for one video into one single-tile `ImageInput` for each frame."""
        raise NotImplementedError

    def video_offsets(self, batch: Any) -> np.ndarray | None:
        """Return the `[3, rows]` rotary positions of a video's tokens, relative to its start.

        None means that the frames have the same positions as a sequence of images.
        """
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
        """Run `embed`, the model's `embed_multimodal`, and return `[rows, width]` for each image.

        The tower must see the images in the order given.
        """
        return embed(**inputs)

    def project(self, model: torch.nn.Module, features: torch.Tensor) -> torch.Tensor:
        """Apply the projector to one image's tower features, giving the decoder's input rows."""
        return model.get_submodule(self.projector.engine)(features)
