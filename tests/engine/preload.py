"""What the fork server imports once, so that each test engine need not."""

import os
from types import SimpleNamespace

if os.environ.get("TRITON_INTERPRET") == "1":
    from triton.backends import backends

    # vLLM uses its Triton kernels on a CPU only if it finds a back end of this name.
    backends["cpu"] = SimpleNamespace(driver=SimpleNamespace(is_active=lambda: False))

    from vllm.v1.worker.gpu.metrics import logits

    logits.libdevice = SimpleNamespace(isnan=lambda x: x != x)  # The interpreter has no libdevice.

import vllm.v1.engine.core  # noqa: F401

import vlmtap.actors.engine.worker  # noqa: F401
