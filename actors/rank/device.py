"""Moves indices to the device and rows from it, without ever making the engine wait."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import torch


def upload(index: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(index)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def download(tensors: list[torch.Tensor]) -> tuple[list[torch.Tensor], torch.cuda.Event | None]:
    """Host copies, made in one transfer on a side stream. They are valid once the event has fired."""
    if not tensors or not tensors[0].is_cuda:
        return tensors, None
    return _outlet(tensors[0].device).download(tensors)


class _Outlet:
    """One transfer is under way at a time, or a host that runs ahead would pile up rows on the device."""

    def __init__(self, device: torch.device) -> None:
        self._side = torch.cuda.Stream(device)
        self._packed: torch.Tensor | None = None

    def download(self, tensors: list[torch.Tensor]) -> tuple[list[torch.Tensor], torch.cuda.Event]:
        main = torch.cuda.current_stream(self._side.device)
        main.wait_stream(self._side)  # The device waits, not the host. Its next kernels may reuse the memory.
        self._packed = None
        self._packed = pack(tensors)
        host = torch.empty(len(self._packed), dtype=torch.uint8, device="cpu", pin_memory=True)
        self._side.wait_stream(main)
        with torch.cuda.stream(self._side):
            host.copy_(self._packed, non_blocking=True)
        return unpack(host, tensors), self._side.record_event()


_outlet = cache(_Outlet)


def pack(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensors[index].flatten().view(torch.uint8) for index in _widest_first(tensors)])


def unpack(packed: torch.Tensor, like: list[torch.Tensor]) -> list[torch.Tensor]:
    order = _widest_first(like)
    chunks = dict(zip(order, packed.split([like[index].nbytes for index in order]), strict=True))
    return [chunks[index].view(tensor.dtype).view(tensor.shape) for index, tensor in enumerate(like)]


@contextmanager
def noting_syncs(device: torch.device, places: Counter[str]) -> Iterator[None]:
    """Count the lines of code that wait for a GPU inside the block."""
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


def _widest_first(tensors: list[torch.Tensor]) -> list[int]:
    """In this order, every tensor starts at a multiple of its element size."""
    return sorted(range(len(tensors)), key=lambda index: -tensors[index].itemsize)
