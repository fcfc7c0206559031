"""Detects this machine's GPUs, cores and support for bfloat16."""

import joblib
import torch

from vlmtap.errors import UsageError

_FIRST_WITH_BFLOAT16 = (8, 0)


def machine_has_gpus() -> bool:
    return _count_cards() > 0


def usable_cores() -> int:
    """The number of cores, limited by this process's affinity and its container's CPU quota."""
    return joblib.cpu_count()


def runs_bfloat16(gpu: bool) -> bool:
    """Whether the devices support bfloat16 natively.

    Older GPUs lack it. On a CPU without AMX or AVX512-BF16, it is several times slower than float32.
    """
    if not gpu:
        return any(map(torch.cpu.get_capabilities().get, ("amx_tile", "avx512_bf16")))
    cards = range(_count_cards())
    return all(torch.cuda.get_device_capability(card) >= _FIRST_WITH_BFLOAT16 for card in cards)


def _count_cards() -> int:
    if (count := torch.cuda.device_count()) and not torch.cuda.is_available():
        raise UsageError(
            f"this machine has a GPU, but CUDA {torch.version.cuda} cannot start on it; install an NVIDIA "
            "driver that supports it (`nvidia-smi` shows the newest that yours does), or use the CPU by "
            "setting CUDA_VISIBLE_DEVICES to nothing"
        )
    return count
