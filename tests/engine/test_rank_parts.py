"""Parts of a rank that import vLLM, in situations that only a GPU's engine brings about."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig

from tests.capture.parcels import tensors
from vlmtap.actors.families import Llama
from vlmtap.actors.families.table import stream
from vlmtap.actors.protocol import Order, Want
from vlmtap.actors.rank import hooks
from vlmtap.actors.rank.device import PEAK_BYTES
from vlmtap.actors.rank.ledger import Segment, Share
from vlmtap.actors.rank.recorder import Recorder

pytestmark = pytest.mark.engine

ROWS, WIDTH = 5, 6


def recording(point):
    parcels = []
    recorder = Recorder({point: Share()}, parcels.append)
    recorder.ledger.open(Order(1, [Want((point,), torch.arange(1, ROWS).numpy().tobytes())], 1))
    return recorder, parcels


class NoSyncs(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator not in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("sums_to_stream", [True, False])
def test_the_stream_is_checked_without_a_sync_and_beside_an_overflow(sums_to_stream):
    block, norm = nn.Identity(), nn.RMSNorm(WIDTH)
    recorder, parcels = recording("layer.0")
    hooks.attach(hooks.Probe("layer.0", block, WIDTH, stream), recorder)
    hooks.guard_residual_stream(block, norm, recorder)
    hidden, residual = torch.randn(2, ROWS, WIDTH, generator=torch.Generator().manual_seed(0))
    hidden[0] = torch.nan
    with torch.no_grad(), NoSyncs(), recorder.step():
        recorder.expect("tokens", [Segment(1, 0, 0, ROWS)])
        block((hidden, residual))
        norm(hidden + residual if sums_to_stream else hidden)
    parcels[0].settle()
    assert bool(parcels[0].faults) is not sums_to_stream


def test_mlp_act_when_the_activation_is_fused_with_a_rounding_to_fp8(monkeypatch):
    from vllm.model_executor.models import llama

    from vlmtap.actors.vllm_glue.probes import find_probes

    class Projection(nn.Module):
        def forward(self, rows):
            return rows, None

    mlp = SimpleNamespace(gate_up_proj=Projection(), down_proj=Projection(), act_fn=None)
    recorder, parcels = recording("mlp_act")
    site = Llama(LlamaConfig(intermediate_size=WIDTH)).block(0)["mlp_act"]
    hooks.attach(*find_probes(SimpleNamespace(mlp=mlp), {"mlp_act": site}, 0, 1), recorder)
    monkeypatch.setattr(llama, "maybe_fused_act_quant", lambda *_: SimpleNamespace(data="8 bits", scale=1))
    gate, up = torch.randn(2, ROWS, WIDTH)
    with recorder.step():
        recorder.expect("tokens", [Segment(1, 0, 0, ROWS)])
        llama.LlamaMLP.forward(mlp, torch.cat([gate, up], dim=1))
    assert not parcels[0].faults
    torch.testing.assert_close(tensors(parcels[0])[0], (gate * gate.sigmoid() * up)[1:])


@pytest.mark.parametrize(("by_hand", "reserved"), [(None, PEAK_BYTES), (1 << 32, 0)])
def test_captures_peak_is_taken_from_what_the_kv_cache_gets(by_hand, reserved, monkeypatch):
    from vlmtap.actors.vllm_glue.worker import CaptureWorker, Worker

    monkeypatch.setattr(Worker, "determine_available_memory", lambda self: 1 << 32)
    worker = object.__new__(CaptureWorker)
    worker.cache_config = SimpleNamespace(kv_cache_memory_bytes=by_hand)
    assert worker.determine_available_memory() == (1 << 32) - reserved
