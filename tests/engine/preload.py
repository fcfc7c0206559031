"""What the fork server imports once, so that each test engine need not."""

import torch
import vllm.v1.engine.core  # noqa: F401

from vlmtap.actors.vllm.worker import CaptureWorker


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


def shortcuts(worker):
    """The savings that change no result, so that no comparison would miss them."""
    from vllm import ir

    model = worker.model_runner.get_model()
    forwards = [vars(module).get("forward") for module in model.modules()]
    return {
        "norm": ir.ops.rms_norm.get_priority()[0],
        "activations": any(getattr(one, "__module__", "").endswith("cpu.layers") for one in forwards),
        "packed": any(weight.is_mkldnn for weight in model.parameters()),
        "no logits": "compute_logits" in vars(model),
    }


for method in (break_buffer, fail_next_step, spoil_kv_cache, shortcuts):
    setattr(CaptureWorker, method.__name__, method)
