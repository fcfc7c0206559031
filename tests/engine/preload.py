"""What the fork server imports once, so that each test engine need not."""

import os
from types import SimpleNamespace

import torch

if os.environ.get("TRITON_INTERPRET") == "1":
    from triton.backends import backends

    # vLLM uses its Triton kernels on a CPU only if it finds a back end of this name.
    backends["cpu"] = SimpleNamespace(driver=SimpleNamespace(is_active=lambda: False))

    from vllm.v1.worker.gpu.metrics import logits

    logits.libdevice = SimpleNamespace(isnan=lambda x: x != x)  # The interpreter has no libdevice.

    from vllm.v1.sample.ops import topk_topp_sampler

    topk_topp_sampler.HAS_TRITON = False  # Nor can it run the top-k kernel, so vLLM's PyTorch one does.

import vllm.v1.engine.core  # noqa: F401

from vlmtap.actors.vllm_glue.worker import CaptureWorker


def break_buffer(worker, point, how):
    """Faults of a compiled graph, for the tests of what must find them."""
    buffers = worker._buffers._buffers
    sound = worker.__dict__.setdefault("sound_buffers", dict(buffers))[point]
    buffers[point] = {"detached": sound.clone(), "shifted": sound[1:], "mended": sound}[how]


def fail_next_step(worker):
    def fail(*step):
        raise ArithmeticError("a kernel\nfailed")

    worker._recorder.expect = fail


def spoil_kv_cache(worker):
    """Block 0 is never handed out, and stands in for those that a request does not have."""
    with torch.inference_mode():
        for layer in worker.compilation_config.static_forward_context.values():
            layer.kv_cache[1:] = torch.nan


for method in (break_buffer, fail_next_step, spoil_kv_cache):
    setattr(CaptureWorker, method.__name__, method)
