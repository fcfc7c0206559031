"""Runs vLLM's official wheel, which has only GPU kernels, on a CPU with plain PyTorch."""

import os

FORCE_VARIABLE = "VLMTAP_CPU"
"""Set for an engine that is planned for the CPU, although vLLM may find a GPU that is hidden from it."""


def platform_plugin() -> str | None:
    """vLLM calls this as it starts. The platform takes over only where vLLM has none of its own."""
    from vllm.platforms import builtin_platform_plugins

    if os.environ.get(FORCE_VARIABLE) or not any(detect() for detect in builtin_platform_plugins.values()):
        return f"{__name__}.platform.TorchCpuPlatform"
    return None
