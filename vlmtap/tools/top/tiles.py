"""Finds the picture that a row's patches lie on: the tile that the model's own processor made."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from vlmtap.actors.planning.plan import plan_engine
from vlmtap.actors.preprocess.prompt_processor import PromptProcessor
from vlmtap.actors.protocol import space_of
from vlmtap.taps.parser import parse_tap
from vlmtap.tools.search.identity import engine_settings
from vlmtap.tools.search.pictures import Picture
from vlmtap.types.record import Column
from vlmtap.types.request import Page
from vlmtap.types.request_builder import make_request
from vlmtap.types.settings import FrameSettings, PromptSettings


@dataclass(frozen=True)
class Tile:
    picture: Image.Image
    grid: tuple[int, int]
    """Its numbers of rows and columns of patches."""


class TileMaker:
    """Runs the processor of a store's model. It loads no weights."""

    def __init__(self, store_settings: dict[str, Any], column: Column, flags: dict[str, Any]) -> None:
        settings = engine_settings(store_settings, flags)
        plan = plan_engine(settings, None, generate=False, gpu=False, recorded=store_settings)
        self._prompts = PromptProcessor(plan)
        image_processor = plan.load_processor(plan.load_family()).image_processor
        self._options = image_processor.to_dict() | settings.processor_args
        self._dpi, self._white_level = store_settings.get("corpus", {}).get("dpi"), settings.white_level
        self._taps = (column.tap,) if "embedding" in store_settings else ("final:last",)
        self._space = "image_embeds" if column.per_token else space_of(parse_tap(column.tap).point)

    def tile(self, source: Picture, number: int) -> Tile | None:
        """Return a tile of an image or a page, or None if it has no tile of that number."""
        data = source.path.read_bytes()
        file = data if source.page is None else Page(data, source.page, self._dpi)
        request = make_request("top", [file], PromptSettings(), FrameSettings(), taps=self._taps)
        (image,) = self._prompts.prepare(request).images
        patches = image.layout.patches[self._space]
        if number not in patches[:, 0]:
            return None
        rows, columns = (patches[:, 1:].max(0) + 1).tolist()
        pixels = image.inputs["pixel_values"]
        # A processor that flattens its patches makes one tile, by resizing the whole picture.
        if pixels.ndim != 4:
            return Tile(Image.fromarray(source.pixels(self._white_level)), (rows, columns))
        return Tile(self._as_picture(pixels[number]), (rows, columns))

    def _as_picture(self, pixels: torch.Tensor) -> Image.Image:
        values = pixels.float().permute(1, 2, 0).numpy()
        if self._options.get("do_normalize"):
            values = values * self._options["image_std"] + self._options["image_mean"]
        if self._options.get("do_rescale"):
            values = values / self._options["rescale_factor"]
        return Image.fromarray(values.round().clip(0, 255).astype(np.uint8))
