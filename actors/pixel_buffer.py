"""Shared memory through which a preparer passes a request's pixels to the ranks.

The replica owns the buffer and never reads it. It is an anonymous file (memfd), so it is freed when its owner
dies, and a container's small /dev/shm does not limit its size.
"""

import math
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

BufferAddress = tuple[int, int, int]
"""The owner's pid, its file descriptor, and a random number that detects reuse of that descriptor."""

_DTYPES = [dtype for name, dtype in sorted(vars(torch).items()) if isinstance(dtype, torch.dtype)]
_MAX_DIMENSIONS = 6
_ALIGNMENT = 64


class SharedPixelBuffer:
    """The pixel buffer of one request. Other processes open it by its `address`."""

    def __init__(self) -> None:
        number = secrets.randbits(62)
        self.address: BufferAddress = os.getpid(), os.memfd_create(f"vlmtap-{number}"), number

    def close(self) -> None:
        os.close(self.address[1])


def put(address: BufferAddress, tensors: Sequence[torch.Tensor]) -> list[np.ndarray]:
    """Write tensors into a buffer, and return for each one the int64 locator that `get` takes."""
    locators = []
    with _opened(address) as descriptor, open(descriptor, "wb", closefd=False) as file:
        for tensor in tensors:
            start = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
            file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
            shape = (*tensor.shape, *[0] * (_MAX_DIMENSIONS - tensor.ndim))
            locators.append(np.array([*address, start, _DTYPES.index(tensor.dtype), tensor.ndim, *shape]))
    return locators


def get(locator: Sequence[int]) -> torch.Tensor:
    """Return the tensor that a locator from `put` describes. It is memory-mapped, not copied."""
    process, descriptor, number, start, dtype_index, dimensions, *padded = locator
    dtype, shape = _DTYPES[dtype_index], padded[:dimensions]
    stop = start + math.prod(shape) * dtype.itemsize
    with _opened((process, descriptor, number)) as own:
        memory = torch.from_file(
            f"/proc/self/fd/{own}", shared=False, size=stop, dtype=torch.uint8, device="cpu"
        )
    return memory[start:].view(dtype).view(shape)


def can_reach(address: BufferAddress) -> bool:
    """Whether this process can open the buffer.

    It cannot from another node, or where the kernel hides one process's files from another.
    """
    try:
        with _opened(address):
            return True
    except OSError:
        return False


@contextmanager
def _opened(address: BufferAddress) -> Iterator[int]:
    process, descriptor, number = address
    own = os.open(f"/proc/{process}/fd/{descriptor}", os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        if f"vlmtap-{number}" not in os.readlink(f"/proc/self/fd/{own}"):
            raise FileNotFoundError("the pixels of this request are gone")
        yield own
    finally:
        os.close(own)
