"""Copies indices to the device and rows from it, without blocking the thread that runs the model."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import torch

SLICE_BYTES = 32 << 20
"""Rows are selected, processed and copied off the device in chunks of about this size."""

PEAK_BYTES = 12 * SLICE_BYTES
"""The device memory reserved for capture: an operation's temporaries, two waiting chunks and their copies."""


def rows_at_once(width: int) -> int:
    """How many float32 rows of this width fit in `SLICE_BYTES`."""
    return max(SLICE_BYTES // (width * torch.float32.itemsize), 1)


def use_full_float32() -> None:
    """Switch off TF32 in cuDNN, which would round a float32 tower's convolution to ten mantissa bits."""
    torch.backends.cudnn.allow_tf32 = False


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def upload(index: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy an array to the device without blocking."""
    tensor = torch.from_numpy(index)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class UploadCache:
    """Uploads each distinct array once per step, since a range of layers uses the same indices."""

    def __init__(self) -> None:
        self._tensors: dict[object, torch.Tensor] = {}

    def of(self, index: np.ndarray, device: torch.device) -> torch.Tensor:
        if (key := (index.tobytes(), index.shape, index.dtype)) not in self._tensors:
            self._tensors[key] = upload(index, device)
        return self._tensors[key]


def download(tensors: list[torch.Tensor]) -> tuple[np.ndarray, torch.cuda.Event | None]:
    """Copy the tensors' concatenated bytes to the host, in one transfer on a side stream.

    The array is valid once the returned event has completed. On a CPU there is no event.
    """
    if not tensors[0].is_cuda:
        return pack(tensors).numpy(), None
    return _downloader(tensors[0].device).download(tensors)


class _Downloader:
    """Copies from one GPU to the host, one transfer at a time.

    Otherwise a host that runs ahead of the GPU would let rows pile up in device memory.
    """

    def __init__(self, device: torch.device) -> None:
        self._side = torch.cuda.Stream(device)
        self._packed: torch.Tensor | None = None

    def download(self, tensors: list[torch.Tensor]) -> tuple[np.ndarray, torch.cuda.Event]:
        main = torch.cuda.current_stream(self._side.device)
        main.wait_stream(self._side)  # The device waits, not the host. Its next kernels may reuse the memory.
        self._packed = None
        self._packed = pack(tensors)
        host = torch.empty(len(self._packed), dtype=torch.uint8, device="cpu", pin_memory=True)
        self._side.wait_stream(main)
        with torch.cuda.stream(self._side):
            host.copy_(self._packed, non_blocking=True)
        # With a blocking event, the sender's thread sleeps while it waits instead of spinning.
        return host.numpy(), self._side.record_event(torch.cuda.Event(blocking=True))


_downloader = cache(_Downloader)


def pack(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Concatenate the tensors' bytes into one flat uint8 tensor."""
    parts = [tensor.contiguous().view(-1).view(torch.uint8) for tensor in tensors]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


@contextmanager
def noting_syncs(device: torch.device, places: Counter[str]) -> Iterator[None]:
    """Count in `places`, by source line, each synchronisation with the GPU inside the block."""
    if device.type != "cuda":
        yield
        return
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    for warning in caught or ():
        if "synchronizing CUDA operation" in str(warning.message):
            places[f"{Path(*Path(warning.filename).parts[-3:])}:{warning.lineno}"] += 1
