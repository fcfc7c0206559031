"""Parts of a rank that import vLLM, in situations that only a GPU's engine brings about."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from vlmtap.actors.capture.ledger import Segment
from vlmtap.actors.capture.messages import Order, Want
from vlmtap.actors.capture.recorder import PEAK_BYTES, Recorder

pytestmark = pytest.mark.engine

ROWS, WIDTH = 5, 6


def recording(point):
    parcels = []
    recorder = Recorder({point: 0}, parcels.append)
    recorder.ledger.open(Order(1, [torch.arange(1, ROWS).numpy().tobytes()], [Want(point, 0, None)], 1))
    return recorder, parcels


class NoSyncs(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator not in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("sums_to_stream", [True, False])
def test_the_stream_is_checked_without_a_sync_and_beside_an_overflow(sums_to_stream):
    from vlmtap.actors.engine import hooks, probes

    decoder = probes.Decoder(nn.Identity(), WIDTH, nn.ModuleList([nn.Identity()]), nn.RMSNorm(WIDTH))
    recorder, parcels = recording("layer.0")
    hooks.attach(probes.Probe("layer.0", decoder.blocks[0], WIDTH, probes.stream), recorder)
    hooks.guard_residual_stream(decoder, recorder)
    hidden, residual = torch.randn(2, ROWS, WIDTH, generator=torch.Generator().manual_seed(0))
    hidden[0] = torch.nan
    with torch.no_grad(), NoSyncs(), recorder.step():
        recorder.expect("tokens", [Segment(1, 0, 0, ROWS)])
        decoder.blocks[0]((hidden, residual))
        decoder.norm(hidden + residual if sums_to_stream else hidden)
    parcels[0].settle()
    assert bool(parcels[0].faults) is not sums_to_stream


def test_mlp_act_when_the_activation_is_fused_with_a_rounding_to_fp8(monkeypatch):
    from vllm.model_executor.models import llama

    from vlmtap.actors.engine import hooks, probes

    class Projection(nn.Module):
        output_partition_sizes, num_kv_head_replicas = (WIDTH, WIDTH), 1

        def forward(self, rows):
            return rows, None

    mlp = SimpleNamespace(gate_up_proj=Projection(), down_proj=Projection(), act_fn=None)
    attention = SimpleNamespace(qkv_proj=Projection(), q_size=1, kv_size=1)
    block = SimpleNamespace(self_attn=attention, mlp=mlp, input_layernorm=None, post_attention_layernorm=None)
    decoder = probes.Decoder(None, WIDTH, [block], None)
    recorder, parcels = recording("layer.0.mlp_act")
    found = {probe.point: probe for probe in probes.decoder_probes(decoder, 0, inside_blocks=True)}
    hooks.attach(found["layer.0.mlp_act"], recorder)
    monkeypatch.setattr(llama, "maybe_fused_act_quant", lambda *_: SimpleNamespace(data="8 bits", scale=1))
    gate, up = torch.randn(2, ROWS, WIDTH)
    with recorder.step():
        recorder.expect("tokens", [Segment(1, 0, 0, ROWS)])
        llama.LlamaMLP.forward(mlp, torch.cat([gate, up], dim=1))
    assert not parcels[0].faults
    torch.testing.assert_close(parcels[0].tensors[0], (gate * gate.sigmoid() * up)[1:])


@pytest.mark.parametrize(("by_hand", "reserved"), [(None, PEAK_BYTES), (1 << 32, 0)])
def test_captures_peak_is_taken_from_what_the_kv_cache_gets(by_hand, reserved, monkeypatch):
    from vlmtap.actors.engine.worker import CaptureWorker, Worker

    monkeypatch.setattr(Worker, "determine_available_memory", lambda self: 1 << 32)
    worker = object.__new__(CaptureWorker)
    worker.cache_config = SimpleNamespace(kv_cache_memory_bytes=by_hand)
    assert worker.determine_available_memory() == (1 << 32) - reserved
