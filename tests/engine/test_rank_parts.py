"""Parts of a rank that import vLLM, in situations that only a GPU's engine brings about."""

from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig

from vlmtap.actors.families import Llama
from vlmtap.actors.families.table import stream
from vlmtap.actors.protocol import CapturePlan, CaptureSpec
from vlmtap.actors.worker import hooks
from vlmtap.actors.worker.device import PEAK_BYTES
from vlmtap.actors.worker.recorder import Recorder
from vlmtap.actors.worker.tracker import BatchSegment, ColumnShard

pytestmark = pytest.mark.engine

ROWS, WIDTH = 5, 6


def recording(point):
    step_outputs = []
    recorder = Recorder({point: ColumnShard()}, step_outputs.append)
    recorder.tracker.open(CapturePlan(1, [CaptureSpec((point,), torch.arange(1, ROWS).numpy().tobytes())], 1))
    return recorder, step_outputs


class NoSyncs(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator not in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("sums_to_stream", [True, False])
def test_the_stream_is_checked_without_a_sync_and_beside_an_overflow(sums_to_stream):
    block, norm = nn.Identity(), nn.RMSNorm(WIDTH)
    recorder, step_outputs = recording("layer.0")
    hooks.attach(hooks.HookSite("layer.0", block, WIDTH, stream), recorder)
    hooks.guard_residual_stream(block, norm, recorder)
    hidden, residual = torch.randn(2, ROWS, WIDTH, generator=torch.Generator().manual_seed(0))
    hidden[0] = torch.nan
    with torch.no_grad(), NoSyncs(), recorder.step():
        recorder.expect("tokens", [BatchSegment(1, 0, 0, ROWS)])
        block((hidden, residual))
        norm(hidden + residual if sums_to_stream else hidden)
    step_outputs[0].synchronize()
    assert bool(step_outputs[0].failures) is not sums_to_stream


def test_mlp_act_is_not_fused_with_a_rounding_to_fp8():
    from vllm.model_executor.layers.fusion.quant_activation import get_input_quant_key
    from vllm.model_executor.layers.linear import LinearBase

    from vlmtap.actors.vllm.hook_sites import find_hook_sites, keep_inputs_unquantised

    down_proj = object.__new__(LinearBase)
    nn.Module.__init__(down_proj)
    down_proj._input_quant_key = "fp8"
    assert get_input_quant_key(down_proj) == "fp8"
    site = Llama(LlamaConfig(intermediate_size=WIDTH)).block(0)["mlp_act"]
    block = SimpleNamespace(mlp=SimpleNamespace(down_proj=down_proj))
    keep_inputs_unquantised(find_hook_sites(block, {"mlp_act": site}, 0, 1))
    assert get_input_quant_key(down_proj) is None


def test_keys_are_read_through_a_backend_of_two_kernels():
    from vllm.v1.attention.backends.composite import (
        MMPrefixAttentionRouting,
        create_composite_attention_backend,
    )

    from vlmtap.actors.vllm.cpu.attention import TorchAttentionBackend
    from vlmtap.actors.vllm.key_cache import KeyCache

    class Kernel:
        def __init__(self):
            self.scale, self.logits_soft_cap = 0.25, 30.0

        def __getattr__(self, name):
            return None

        def do_kv_cache_update(self, layer, keys, values, cache, slots):
            cache[0] = torch.cat([keys, values], -1).transpose(0, 1)

    class General(TorchAttentionBackend):
        get_impl_cls = staticmethod(lambda: Kernel)

    class Causal(General):
        pass

    names = {"name": "Both", "backend_name": "BOTH", "module": __name__}
    backend = create_composite_attention_backend(
        General, Causal, routing_policy=MMPrefixAttentionRouting, **names
    )
    cache = torch.randn(3, 1, 16, 8)
    sizes = {"num_heads": 2, "num_kv_heads": 1, "head_size": 4, "sliding_window": None}
    module = SimpleNamespace(impl=backend.get_impl_cls()(), kv_cache=cache, layer_name="attn", **sizes)
    group = SimpleNamespace(layer_names=["attn"], block_size=16)
    runner = SimpleNamespace(dtype=torch.float32, kv_cache_config=SimpleNamespace(kv_cache_groups=[group]))
    layer = KeyCache(runner, {"point": module}).layer("point")
    assert (layer.scale, layer.soft_cap) == (0.25, 30.0)
    assert torch.equal(layer.keys(torch.tensor([[2]]))[0], cache[2, ..., :4])
    assert torch.equal(layer.values(torch.tensor([[2]]))[0], cache[2, ..., 4:])


@pytest.mark.parametrize(("shares_gpu", "budget"), [(True, 9 << 30), (False, None)])
def test_a_worker_starts_on_a_card_that_a_notebook_uses_and_switches_tf32_off(
    shares_gpu, budget, monkeypatch, tmp_path
):
    from vllm.config import CacheConfig
    from vllm.v1.worker import gpu_worker

    from vlmtap.actors.vllm.worker import MOST_KV_BYTES, CaptureWorker, Worker

    def init_device(self):
        card = SimpleNamespace(total_memory=24 << 30, free_memory=12 << 30, device_="cuda:0")
        with suppress(ValueError):
            self.budget = gpu_worker.request_memory(card, CacheConfig(gpu_memory_utilization=0.75), 0)

    monkeypatch.setattr(Worker, "init_device", init_device)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    worker = object.__new__(CaptureWorker)
    worker.budget = None
    worker.vllm_config = SimpleNamespace(additional_config={MOST_KV_BYTES: 1} if shares_gpu else {})
    (rendezvous := tmp_path / "ranks").touch()
    worker.parallel_config = SimpleNamespace(world_size=1)
    worker.distributed_init_method = rendezvous.as_uri()
    worker.init_device()
    assert (worker.budget, torch.backends.cudnn.allow_tf32) == (budget, False)
    assert not rendezvous.exists()


@pytest.mark.parametrize(
    ("by_hand", "most", "given"),
    [(None, {}, (1 << 32) - PEAK_BYTES), (1 << 32, {}, 1 << 32), (None, {"vlmtap_most_kv_bytes": 99}, 99)],
)
def test_the_kv_cache_gets_what_capture_leaves_or_what_it_needs(by_hand, most, given, monkeypatch):
    from vlmtap.actors.vllm.worker import CaptureWorker, Worker

    monkeypatch.setattr(Worker, "determine_available_memory", lambda self: 1 << 32)
    worker = object.__new__(CaptureWorker)
    worker.cache_config = SimpleNamespace(kv_cache_memory_bytes=by_hand)
    worker.vllm_config = SimpleNamespace(additional_config=most)
    assert worker.determine_available_memory() == given
