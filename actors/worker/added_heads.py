"""Loads a head onto a rank whose engine is running, and whose KV cache has its size already."""

import psutil
import torch

from vlmtap.errors import UsageError
from vlmtap.taps.heads import Head, read_head
from vlmtap.taps.shapes import HeadShape

_MIB = 1 << 20


def load_added_head(name: str, path: str, shape: HeadShape, device: torch.device, reserved: int) -> Head:
    """Read the head that the replica saw as `shape`, and move it to the device.

    Raises UsageError unless `reserved` bytes stay free there for the model's steps.
    """
    head = read_head(name, path)
    if head.shape() != shape:
        raise UsageError(f"the head {name} in {path} changed while it was being read; add it again")
    needed = sum(
        part.nbytes for part in (head.weight, head.bias, head.centre, head.threshold) if part is not None
    )
    # On a CPU, reading the head has taken its memory already.
    spare = max(_free_bytes(device) + needed * (device.type == "cpu") - reserved, 0)
    if needed <= spare:
        try:
            return head.to(device)
        except torch.OutOfMemoryError:  # Another program took the memory meanwhile.
            spare = 0
    raise UsageError(
        f"the head {name} takes {needed / _MIB:,.0f} MiB on each rank, and {device} has {spare / _MIB:,.0f} "
        f'MiB to spare; free some memory, or give it to load as heads={{"{name}": PATH}}, which counts it '
        "before the KV cache is sized"
    )


def _free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    torch.cuda.empty_cache()  # What the steps have cached is counted as reserved.
    return torch.cuda.mem_get_info(device)[0]
