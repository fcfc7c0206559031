"""Normalises pixels on the device, so that they can travel as uint8, at a quarter of float32's size."""

import torch

SCALING_INPUT = "vlmtap_scaling"
"""The model input that accompanies uint8 pixels: three per-channel offsets, then three divisors."""


def normalised(pixels: torch.Tensor, scaling: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Subtract each channel's offset and divide by its divisor, exactly as the processor would.

    `pixels` is `[..., 3, height, width]`, or `[patches, columns]` with the columns grouped by channel.
    """
    inner = pixels.shape[-1] // 3 if pixels.ndim == 2 else pixels.shape[-2] * pixels.shape[-1]
    shift, divisor = scaling.view(2, 3, 1)
    return pixels.reshape(-1, 3, inner).float().sub_(shift).div_(divisor).to(dtype).view(pixels.shape)
