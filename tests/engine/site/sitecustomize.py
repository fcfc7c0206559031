"""Lets a CPU run what GPU users get: vLLM's V2 runner, its Triton kernels interpreted, and async scheduling.

The harness puts this folder on the path of an engine's processes.
"""

import os
from types import SimpleNamespace


def allow_triton():
    from triton.backends import backends

    backends["cpu"] = SimpleNamespace(driver=SimpleNamespace(is_active=lambda: False))


if os.environ.get("TRITON_INTERPRET") == "1":
    allow_triton()
