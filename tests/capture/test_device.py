"""The device side of capture. It needs only torch, and also runs on a GPU where there is one."""

import warnings
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vlmtap.actors.protocol import Order, Want
from vlmtap.actors.rank import recorder as recorder_module
from vlmtap.actors.rank.buffers import Buffers, keep
from vlmtap.actors.rank.device import noting_syncs, pack, unpack
from vlmtap.actors.rank.ledger import Segment
from vlmtap.actors.rank.recorder import Recorder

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


class PeakBytes(TorchDispatchMode):
    """The most that the tensors made inside hold at once."""

    peak = 0

    def __init__(self, *given):
        super().__init__()
        self._given = {tensor.untyped_storage().data_ptr() for tensor in given}
        self._live = weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() not in self._given:
            self._live.add(result.untyped_storage())
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._live))
        return result


@pytest.mark.parametrize("pool", ["mean", "max", None])
def test_a_step_holds_a_bounded_share_of_its_rows_on_the_device(pool, monkeypatch):
    slice_bytes, points, batch = 1 << 14, [f"layer.{n}" for n in range(8)], torch.ones(1024, 64)
    bound = recorder_module.PEAK_BYTES * slice_bytes // recorder_module.SLICE_BYTES
    monkeypatch.setattr(recorder_module, "SLICE_BYTES", slice_bytes)

    def to_another_memory(tensors):
        packed = pack(tensors)
        with torch._C._DisableTorchDispatch():
            return unpack(packed.clone(), tensors), None

    monkeypatch.setattr("vlmtap.actors.rank.packer.download", to_another_memory)
    parcels = []
    recorder = Recorder(dict.fromkeys(points, 0), parcels.append)
    recorder.ledger.open(Order(1, [np.arange(1024).tobytes()], [Want(p, 0, pool) for p in points], 0))
    with PeakBytes(batch) as memory, recorder.step():
        recorder.expect("tokens", [Segment(1, 0, 0, 1024)])
        for point in points:
            recorder.record(point, batch, batch)
    assert sum(piece.count for piece in parcels[0].pieces) == 8 * 1024
    assert slice_bytes < memory.peak <= bound < batch.nbytes


@on_each_device
@pytest.mark.parametrize("holds", [True, False])
def test_a_condition_on_the_device_is_read_with_the_rows(device, holds):
    recorder, parcels = recording([1])
    batch = torch.randn(ROWS, WIDTH, device=device)
    with recorder.step():
        recorder.expect("tokens", [Segment(1, 0, 0, 4)])
        recorder.record("final", batch)
        recorder.fail_if(torch.tensor(holds, device=device), "wrong", ["final"])
    parcels[0].settle()
    assert_delivered(parcels[0], batch, {1: 0})
    assert {fault.cause for fault in parcels[0].faults} == ({"wrong"} if holds else set())


def test_syncs_are_counted_by_line_without_the_users_folders(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", (modes := []).append)
    with noting_syncs(torch.device("cuda"), places := Counter()):
        for text in ("called a synchronizing CUDA operation", "something else") * 2:
            warnings.warn_explicit(text, UserWarning, "/home/me/actors/engine/hooks.py", 7)
    assert (places, modes) == ({"actors/engine/hooks.py:7": 2}, ["warn", 0])


@needs_gpu
def test_a_real_sync_is_counted():
    with noting_syncs(torch.device("cuda"), places := Counter()):
        torch.ones(1, device="cuda").item()
    assert places.total() == 1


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
