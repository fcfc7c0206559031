"""What a rank does differently on a CPU."""

from typing import Any

import torch

from vlmtap.actors.vllm_glue.cpu import all_reduce, compile_cache, heap, prefill, runner, tower
from vlmtap.actors.vllm_glue.cpu.two_way import TwoWayAttention

__all__ = ["TwoWayAttention", "install"]


def install(model_runner: Any, v2: bool) -> None:
    if not v2:
        runner.install(model_runner)
    heap.install()
    tower.install()
    compile_cache.install()
    if torch.backends.cpu.get_cpu_capability() == "AVX2":
        prefill.install()
        all_reduce.install()
