"""The device side of capture. It needs only torch, and also runs on a GPU where there is one."""

import numpy as np
import pytest
import torch

from vlmtap.actors.capture.buffers import Buffers, keep
from vlmtap.actors.capture.device import pack, unpack
from vlmtap.actors.capture.ledger import Segment
from vlmtap.actors.capture.messages import Order, Want
from vlmtap.actors.capture.recorder import Recorder

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])

ROWS, WIDTH = 8, 5


def recording(keys):
    """A recorder that owes each request its rows 1 to 3 of `final`, plain and in both pools."""
    parcels = []
    recorder = Recorder({"final": 0}, parcels.append)
    for key in keys:
        wants = [Want("final", 0, pool) for pool in ("max", None, "mean")]
        recorder.ledger.open(Order(key, [np.arange(1, 4).tobytes()], wants, 1))
    return recorder, parcels


def assert_delivered(parcel, batch, offsets):
    if parcel.copied:
        parcel.copied.synchronize()
    assert len(parcel.pieces) == 3 * len(offsets)
    for piece, tensor in zip(parcel.pieces, parcel.tensors, strict=True):
        rows = batch[offsets[piece.key] :][1:4].cpu()
        expected = [rows.float().amax(0, keepdim=True), rows, rows.float().sum(0, keepdim=True)][piece.want]
        torch.testing.assert_close(tensor, expected)


@on_each_device
def test_tensors_of_mixed_dtypes_share_one_transfer(device):
    tensors = [torch.randn(1, 3, device=device).to(dtype) for dtype in (torch.bfloat16, torch.float32) * 2]
    torch.testing.assert_close(unpack(pack(tensors), tensors), tensors, atol=0, rtol=0)


@on_each_device
def test_rows_and_pools_of_several_requests(device):
    recorder, parcels = recording([7, 9])
    batch = 70000 * torch.randn(ROWS, WIDTH, device=device, dtype=torch.bfloat16)
    with recorder.step():
        recorder.expect("tokens", [Segment(9, 0, 0, 4), Segment(7, 4, 0, 4)])
        recorder.record("final", batch)
    assert_delivered(parcels[0], batch, {9: 0, 7: 4})
    if device == "cuda":
        assert parcels[0].tensors[0].is_pinned()
        assert len({tensor.untyped_storage().data_ptr() for tensor in parcels[0].tensors}) == 1


@on_each_device
def test_a_buffer_that_the_graph_never_writes_fails_the_request(device):
    recorder, parcels = recording([1])
    buffers = Buffers(ROWS, torch.float32, torch.device(device))
    buffers.add("final", WIDTH)
    with recorder.step():
        recorder.expect("tokens", [Segment(1, 0, 0, 4)])
        buffers.drain(recorder)
    assert not parcels[0].pieces
    assert "never writes final" in parcels[0].faults[0].cause


@on_each_device
def test_each_step_drains_its_own_rows(device):
    recorder, parcels = recording(range(3))
    buffers = Buffers(ROWS, torch.float32, torch.device(device))
    buffer, hidden = buffers.add("final", WIDTH), torch.zeros(6, WIDTH, device=device)

    def forward():
        keep(buffer, [hidden, 2 * hidden])

    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            forward()
        forward = graph.replay
    batches = torch.randn(3, 6, WIDTH, device=device)
    for key, batch in enumerate(batches):
        with recorder.step():
            recorder.expect("tokens", [Segment(key, 0, 0, 4)])
            hidden.copy_(batch)
            forward()
            buffers.drain(recorder)
    for key, batch in enumerate(batches):
        assert_delivered(parcels[key], 3 * batch, {key: 0})


@needs_gpu
def test_a_step_never_waits_for_the_gpu():
    recorder, parcels = recording([1])
    batch = torch.randn(ROWS, WIDTH, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with recorder.step():
            recorder.expect("tokens", [Segment(1, 0, 0, 4)])
            recorder.record("final", batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_delivered(parcels[0], batch, {1: 0})
