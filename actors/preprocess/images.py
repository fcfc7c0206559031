"""Runs a checkpoint's own image processor on the pictures of one request."""

import copy
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import blake3
import cachetools
import numpy as np
import PIL.Image
import torch

from vlmtap.actors.families import ImageInput, VisionFamily
from vlmtap.actors.pixel_scaling import SCALING_INPUT, normalised
from vlmtap.actors.preprocess.files import to_picture
from vlmtap.actors.preprocess.tokenizer_cache import CachingTokenizer
from vlmtap.errors import BadRequestError
from vlmtap.io.images import check_padding, check_thinness
from vlmtap.io.pdf import FITTED_PIXELS
from vlmtap.types.request import Page

_RECENT_BYTES = 32 << 20
_UNSCALED = {"do_rescale": False, "do_normalize": False}


class ImagePreprocessor:
    """Turns a request's images into `ImageInput`s, and caches recent results."""

    def __init__(
        self,
        family: VisionFamily,
        processor: Any,
        arguments: dict[str, Any],
        dtype: torch.dtype,
        white_level: int | None = None,
        resize: Callable[[PIL.Image.Image], PIL.Image.Image] | None = None,
    ) -> None:
        self._white_level, self._resize = white_level, resize
        self._family, self._processor, self._arguments, self._dtype = family, processor, arguments, dtype
        self._process_batch = copy.copy(processor)
        self._process_batch.tokenizer = CachingTokenizer(processor.tokenizer)
        self._scaling: torch.Tensor | None = None
        # Several prompts on one image, even at the same moment, process it once.
        recent: Any = cachetools.LRUCache(_RECENT_BYTES, lambda images: sum(x.nbytes for x in images))
        self._make_once = cachetools.cached(
            recent, key=lambda names, _: names, condition=threading.Condition()
        )(self._make)

    def make(self, images: Sequence[np.ndarray | bytes | Page]) -> list[ImageInput]:
        return self._make_once(tuple(map(_name, images)), images)

    def leave_scaling_to_the_device(self) -> None:
        """Keep pixels as uint8 and normalise them on the device, if the result is bit-identical.

        The comparison uses random pictures that the processor has to pad, crop and tile.
        """
        scaler = self._processor.image_processor
        settings: list[Any] = [
            self._arguments.get(name, getattr(scaler, name, None))
            for name in ("image_mean", "image_std", "rescale_factor")
        ]
        if any(setting is None for setting in settings):
            return
        *channels, factor = settings
        scaling = torch.cat([torch.tensor(values).float().expand(3) * (1 / factor) for values in channels])
        noise = np.random.default_rng(0).integers(0, 256, (150, 190, 3), np.uint8)
        for images in ([noise], [noise[:, :40], noise[:50]]):
            pictures = [self._family.before_processor(to_picture(image)) for image in images]
            try:
                pairs = zip(self._process(pictures, {}), self._process(pictures, _UNSCALED), strict=True)
            except BadRequestError:  # A request's pictures would be refused too, with the reason.
                return
            if not all(self._same_bits(whole, raw, scaling) for whole, raw in pairs):
                return
        self._scaling = scaling

    def _same_bits(self, whole: ImageInput, raw: ImageInput, scaling: torch.Tensor) -> bool:
        pixels = raw.inputs.get("pixel_values")
        if pixels is None or pixels.dtype != torch.uint8 or whole.inputs.keys() != raw.inputs.keys():
            return False
        if pixels.shape[-1] % 3 if pixels.ndim == 2 else pixels.shape[-3] != 3:
            return False
        restored = raw.inputs | {"pixel_values": normalised(pixels, scaling, self._dtype)}
        return all(torch.equal(restored[name], tensor) for name, tensor in whole.inputs.items())

    def _make(self, names: Sequence[str], images: Sequence[np.ndarray | bytes | Page]) -> list[ImageInput]:
        side = self._page_side if any(isinstance(one, Page) and not one.dpi for one in images) else None
        pictures = [to_picture(image, self._white_level, side) for image in images]
        check_thinness(pictures)
        pictures = [self._family.before_processor(picture) for picture in pictures]
        if self._resize is not None:
            pictures = [self._resize(picture) for picture in pictures]
        if self._pads_to_squares(len(pictures)):
            check_padding(pictures)
        more = {} if self._scaling is None else {SCALING_INPUT: self._scaling}
        # Within one engine, an image's pixels can also depend on whether the request has other images:
        # OneVision tiles only a single image.
        return [
            replace(image, inputs=image.inputs | more, source=f"{name} {len(images) > 1} {self._arguments}")
            for name, image in zip(names, self._process(pictures, _UNSCALED if more else {}), strict=True)
        ]

    @cached_property
    def _page_side(self) -> int:
        """The shorter side at which a page has as many pixels as the model takes, whatever its shape.

        Processors state their sizes in many ways, so this counts what one keeps of a large blank page.
        """
        side = math.isqrt(FITTED_PIXELS * 3 // 4)
        picture = self._family.before_processor(PIL.Image.new("RGB", (side, side * 4 // 3), "white"))
        (image,) = self._process([self._resize(picture) if self._resize else picture], {})
        copies = getattr(self._processor.image_processor, "temporal_patch_size", 1)
        return math.ceil(math.sqrt(max(one.numel() for one in image.inputs.values()) / (3 * copies)))

    def _process(self, pictures: list[PIL.Image.Image], overrides: dict[str, bool]) -> list[ImageInput]:
        try:
            batch = self._process_batch(
                text=[self._processor.image_token * len(pictures)],
                images=[pictures],
                return_tensors="pt",
                return_text_replacement_offsets=True,
                **self._arguments | overrides,
            )
        except (ValueError, RuntimeError, ArithmeticError) as error:
            sizes = ", ".join(f"{picture.width}x{picture.height}" for picture in pictures)
            raise BadRequestError(
                f"the model's processor cannot take an image of {sizes}: {error}"
            ) from error
        if not overrides:
            batch["pixel_values"] = batch["pixel_values"].to(self._dtype)
        elif batch["pixel_values"].is_floating_point():  # Stacking several images' tiles makes them float.
            batch["pixel_values"] = batch["pixel_values"].to(torch.uint8)
        texts = [entry["replacement"] for entry in batch["text_replacement_offsets"][0]]
        images = zip(self._family.split(self._processor, batch, texts), pictures, strict=True)
        return [replace(image, picture_size=picture.size) for image, picture in images]

    def _pads_to_squares(self, count: int) -> bool:
        scaler = self._processor.image_processor
        if not hasattr(scaler, "pad_to_square"):
            return False
        if hasattr(scaler, "image_grid_pinpoints"):  # OneVision tiles a single image, and pads several.
            return count > 1
        return bool(self._arguments.get("do_pad", scaler.do_pad))


def _name(image: np.ndarray | bytes | Page) -> str:
    if isinstance(image, Page):
        return f"{image.file_digest} {image.number} {image.dpi} {image.max_pixels}"
    if isinstance(image, bytes):
        return blake3.blake3(image).hexdigest()
    return f"{image.dtype} {image.shape} {blake3.blake3(image.tobytes()).hexdigest()}"
