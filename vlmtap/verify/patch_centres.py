"""The reference for `box[...]`: where each image row's patch lies in its picture.

The engine works that out from the processor's settings. Here it is measured, by giving the processor a
picture whose pixels hold their own coordinates.
"""

import copy
import inspect
import math
from typing import Any

import PIL.Image
import torch
from transformers.image_processing_backends import TorchvisionBackend

from vlmtap.errors import BadRequestError
from vlmtap.taps.parser import Box
from vlmtap.verify.forward import ForwardPass

_NO_PATCH = torch.full((1, 2), torch.nan, dtype=torch.float64)
_EDGE = 1e-5


def rows_in_box(box: Box, centres: torch.Tensor) -> set[int]:
    return {
        row
        for row, (x, y) in enumerate(centres.tolist())
        if box.left <= x + _EDGE < box.right and box.top <= y + _EDGE < box.bottom
    }


def patch_centres(
    done: ForwardPass, inputs: dict[str, Any], images: list[Any], processor: Any, arguments: dict[str, Any]
) -> dict[str, torch.Tensor]:
    """Return the `[rows, 2]` x and y of the rows of `vision`, `projector` and `image_embeds`.

    A row without a patch has NaN. `done` must have recorded `vision.0` and `projector`.
    """
    is_video = isinstance(images[0], dict)
    if grids := _untiled_grids(done, inputs):
        tiles, class_rows = [_even_centres(height, width) for height, width in grids], 0
    else:
        count, rows = done.calls["vision.0"][0].shape[:2]
        pixels = _coordinates(images, processor, arguments) if not is_video else None
        tiles, class_rows = _square_tiles(done.model.config.vision_config, pixels, count), rows
        class_rows -= tiles[0][..., 0].numel()
    patches = sum(tile[..., 0].numel() for tile in tiles)
    projected_rows = sum(call[..., 0].numel() for call in done.calls["projector"])
    merge = round(math.sqrt(patches / projected_rows))
    merged = [torch.nn.functional.avg_pool2d(tile.permute(2, 0, 1), merge).flatten(1).T for tile in tiles]
    # The projector may be given each tile's class token too, or be denied its first patch.
    extra = (projected_rows - sum(map(len, merged))) // len(tiles)
    projector = [torch.cat([_NO_PATCH] * extra + [rows[max(-extra, 0) :]]) for rows in merged]
    if not hasattr(done.model.base_model, "pack_image_features"):
        embeds = projector
    elif is_video:  # OneVision halves each side of a frame, and ends the video with a newline.
        side, covered = math.ceil(len(tiles[0]) / 2), tiles[0][0, 0] + tiles[0][-1, -1]
        embeds = [(_even_centres(side, side) * covered).flatten(0, 1)] * len(tiles) + [_NO_PATCH]
    else:
        embeds = _unpadded(done.model, torch.stack(projector), inputs)
    vision = [torch.cat([_NO_PATCH] * class_rows + [tile.flatten(0, 1)]) for tile in tiles]
    return {"vision": torch.cat(vision), "projector": torch.cat(projector), "image_embeds": torch.cat(embeds)}


def _untiled_grids(done: ForwardPass, inputs: dict[str, Any]) -> list[list[int]]:
    """The patch rows and columns of each picture, for a tower that takes whole pictures of any shape."""
    vision = done.model.config.vision_config
    if done.grids is not None:
        return [sides for _, *sides in done.grids]
    if "image_position_ids" in inputs:
        return (inputs["image_position_ids"].amax(1).flip(-1) + 1).tolist()
    if vision.model_type == "pixtral":
        return (torch.as_tensor(inputs["image_sizes"]) // vision.patch_size).tolist()
    return []


def _even_centres(height: int, width: int) -> torch.Tensor:
    """Return `[height, width, 2]`: the centres of a grid that covers the whole picture."""
    x, y = ((torch.arange(side, dtype=torch.float64) + 0.5) / side for side in (width, height))
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1)


class _ExactResizing(TorchvisionBackend):
    """Plain bilinear interpolation keeps coordinates exact, which other filters do not."""

    def resize(self, image: Any, size: Any, *_: Any, **__: Any) -> Any:
        return super().resize(image, size, PIL.Image.Resampling.BILINEAR, antialias=False)


def _coordinates(images: list[PIL.Image.Image], processor: Any, arguments: dict[str, Any]) -> torch.Tensor:
    """Return `[tiles, 3, size, size]`: each pixel's x and y in its picture, and 1 unless it is padding."""
    scaler = copy.copy(processor.image_processor)
    if not isinstance(scaler, TorchvisionBackend):
        raise BadRequestError("the reference for box needs an image processor that is built on torchvision")
    scaler.__class__ = type(type(scaler).__name__, (type(scaler), _ExactResizing), {})
    processor = copy.copy(processor)
    processor.image_processor = scaler
    pictures = [
        torch.nn.functional.pad(_even_centres(one.height, one.width).float(), (0, 1), value=1).permute(
            2, 0, 1
        )
        for one in images
    ]
    unscaled = {"do_rescale": False, "do_normalize": False, "input_data_format": "channels_first"}
    batch = processor(
        text=[processor.image_token * len(images)],
        images=[pictures],
        return_tensors="pt",
        **arguments | unscaled,
    )
    if "image_sizes" not in batch:
        return batch["pixel_values"].flatten(0, -4)
    counts = _tile_counts(scaler.image_grid_pinpoints, batch["pixel_values"].shape[-1], batch)
    return torch.cat([tiles[:count] for tiles, count in zip(batch["pixel_values"], counts, strict=True)])


def _tile_counts(pinpoints: Any, tile_size: int, inputs: Any) -> list[int]:
    """How many tiles LLaVA-NeXT or OneVision reads of each image. OneVision tiles only a single image."""
    from transformers.models.llava_next.modeling_llava_next import image_size_to_num_patches

    sizes = inputs["image_sizes"]
    if "batch_num_images" in inputs and len(sizes) > 1:
        return [1] * len(sizes)
    return [image_size_to_num_patches(size, pinpoints, tile_size) for size in sizes]


def _square_tiles(vision: Any, pixels: torch.Tensor | None, count: int) -> list[torch.Tensor]:
    """Return the `[side, side, 2]` centres of each tile. Without `pixels`, each is a whole frame."""
    size, patch = (int(torch.tensor(one).max()) for one in (vision.image_size, vision.patch_size))
    middles = (torch.arange(size // patch, dtype=torch.float64) + 0.5) * patch
    tiles = []
    for number in range(count):
        x = y = middles / size
        if pixels is not None:
            tile = pixels[number].double()
            inside = (tile[2] - 1).abs() < 1e-6
            row, column = inside.sum(1).argmax(), inside.sum(0).argmax()
            x = _extended(tile[0, row], inside[row], middles)
            y = _extended(tile[1, :, column], inside[:, column], middles)
        tiles.append(torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1))
    return tiles


def _extended(coordinates: torch.Tensor, inside: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Extend a line of pixels' coordinates to `places`, which may lie in the padding.

    Two pixels well inside are used, because interpolation repeats those at a picture's edge.
    """
    pixels = inside.nonzero().flatten()
    if len(pixels) < 4:
        return torch.full_like(places, torch.nan)
    first, last = pixels[len(pixels) // 4], pixels[-1 - len(pixels) // 4]
    slope = (coordinates[last] - coordinates[first]) / (last - first)
    return coordinates[first] + (places - 0.5 - first) * slope


def _unpadded(model: Any, tiles: torch.Tensor, inputs: dict[str, Any]) -> list[torch.Tensor]:
    """Have LLaVA-NeXT or OneVision arrange the centres `[tiles, rows, 2]` as it does its features."""
    config, pack = model.config, model.base_model.pack_image_features
    counts = _tile_counts(config.image_grid_pinpoints, config.vision_config.image_size, inputs)
    options = {
        name: getattr(config, name)
        for name in ("vision_feature_select_strategy", "vision_aspect_ratio")
        if name in inspect.signature(pack).parameters
    }
    images = tiles.split(counts)
    packed, _ = pack(images, inputs["image_sizes"], image_newline=_NO_PATCH[0], **options)
    # OneVision interpolates a large grid. Each such row stands for the patch that is nearest to it.
    for rows, own in zip(packed, images, strict=True):
        for axis in range(2 * (len(own) > 1)):
            known, between = own[1:, :, axis].unique(), rows[own.shape[1] :, axis]
            nearest = (between[:, None] + _EDGE - known).abs().nan_to_num(2).argmin(1)
            between.copy_(torch.where(between.isnan(), between, known[nearest]))
    return list(packed)
