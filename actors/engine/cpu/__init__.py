"""What a rank does differently on a CPU."""

import torch

from vlmtap.actors.engine.cpu import all_reduce, compile_cache, prefill, tower


def install() -> None:
    tower.install()
    compile_cache.install()
    if torch.backends.cpu.get_cpu_capability() == "AVX2":
        prefill.install()
        all_reduce.install()
