"""Pixels travel as uint8, a quarter of their size, and get the processor's own arithmetic on the device."""

import torch

SCALING_INPUT = "vlmtap_scaling"
"""An image's input beside uint8 pixels: what is taken from each channel, then what each is divided by."""


def normalised(pixels: torch.Tensor, scaling: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Of `[..., 3, height, width]` tiles, or of `[patches, columns]` whose columns go channel by channel."""
    inner = pixels.shape[-1] // 3 if pixels.ndim == 2 else pixels.shape[-2] * pixels.shape[-1]
    shift, divisor = scaling.view(2, 3, 1)
    return pixels.reshape(-1, 3, inner).float().sub_(shift).div_(divisor).to(dtype).view(pixels.shape)
