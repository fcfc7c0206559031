"""What this machine can run with the vLLM that is installed."""

import torch

from vlmtap.actors.modes import vllm_is_cpu_build

_FIRST_WITH_BFLOAT16 = (8, 0)


def machine_has_gpus() -> bool:
    return torch.cuda.device_count() > 0 and not vllm_is_cpu_build()


def runs_bfloat16(gpu: bool) -> bool:
    """Older cards lack it. On a CPU without these instructions, it is several times slower than float32."""
    if not gpu:
        return torch.cpu._is_amx_tile_supported() or torch.cpu._is_avx512_bf16_supported()
    cards = range(torch.cuda.device_count())
    return all(torch.cuda.get_device_capability(card) >= _FIRST_WITH_BFLOAT16 for card in cards)
