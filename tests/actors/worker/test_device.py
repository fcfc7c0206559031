"""The device side of capture. It needs only torch, and also runs on a GPU where there is one."""

import warnings
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.actors.worker.step_outputs import tensors
from vlmtap.actors.protocol import CapturePlan, CaptureSpec
from vlmtap.actors.worker import device as device_module
from vlmtap.actors.worker.attention import AttentionLayer, BlockTables
from vlmtap.actors.worker.buffers import CaptureBuffers, keep
from vlmtap.actors.worker.device import noting_syncs, pack
from vlmtap.actors.worker.operations import Operations, OutputHead
from vlmtap.actors.worker.recorder import Recorder
from vlmtap.actors.worker.tracker import BatchSegment, ColumnShard
from vlmtap.taps.heads import Head
from vlmtap.taps.parser import Op, parse_tap

needs_gpu = pytest.mark.gpu_only
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])

ROWS, WIDTH = 8, 5


def recording(keys):
    """A recorder that owes each request its rows 1 to 3 of `final`, plain and in both pools."""
    step_outputs = []
    recorder = Recorder({"final": ColumnShard()}, step_outputs.append)
    for key in keys:
        specs = [
            CaptureSpec(("final",), np.arange(1, 4).tobytes(), ops)
            for ops in ((Op("max"),), (), (Op("sum"),))
        ]
        recorder.open(CapturePlan(key, specs, 1))
    return recorder, step_outputs


def assert_delivered(step_output, batch, offsets):
    if step_output.copied:
        step_output.copied.synchronize()
    assert len(tensors(step_output)) == 3 * len(offsets) and len(step_output.data) == 1
    for (_, row_range, _), tensor in zip(step_output.row_ranges(), tensors(step_output), strict=True):
        rows = batch[offsets[row_range.key] :][1:4].cpu()
        expected = [rows.float().amax(0, keepdim=True), rows, rows.float().sum(0, keepdim=True)][
            row_range.spec
        ]
        torch.testing.assert_close(tensor, expected)


@on_each_device
def test_all_layers_of_all_requests_make_one_block_in_one_frame(device):
    points, step_outputs = tuple(f"layer.{n}" for n in range(4)), []
    recorder = Recorder(dict.fromkeys(points, ColumnShard()), step_outputs.append)
    for key in range(ROWS):
        recorder.open(CapturePlan(key, [CaptureSpec(points, np.arange(5, 9).tobytes())], 5))
    batches = torch.randn(4, ROWS, WIDTH, device=device)
    with recorder.step():
        recorder.expect("tokens", [BatchSegment(key, key, 5, 1) for key in range(ROWS)])
        for point, batch in zip(points, batches, strict=True):
            recorder.record(point, batch)
    _, data = step_outputs[0].frames()
    assert len(step_outputs[0].tensor_infos) == 1 and data.tobytes() == batches.cpu().numpy().tobytes()


@on_each_device
def test_rows_and_pools_of_several_requests(device):
    recorder, step_outputs = recording([7, 9])
    batch = 70000 * torch.randn(ROWS, WIDTH, device=device, dtype=torch.bfloat16)
    with recorder.step():
        recorder.expect("tokens", [BatchSegment(9, 0, 0, 4), BatchSegment(7, 4, 0, 4)])
        recorder.record("final", batch)
    assert_delivered(step_outputs[0], batch, {9: 0, 7: 4})
    if device == "cuda":
        assert torch.from_numpy(step_outputs[0].data[0]).is_pinned()


@on_each_device
def test_a_buffer_that_the_graph_never_writes_fails_the_request(device):
    recorder, step_outputs = recording([1])
    buffers = CaptureBuffers(ROWS, torch.float32, torch.device(device))
    buffers.add("final", WIDTH)
    with recorder.step():
        recorder.expect("tokens", [BatchSegment(1, 0, 0, 4)])
        buffers.drain(recorder)
    assert not step_outputs[0].tensor_infos
    assert "never writes final" in step_outputs[0].failures[0].cause


@on_each_device
def test_each_step_drains_its_own_rows(device):
    recorder, step_outputs = recording(range(3))
    buffers = CaptureBuffers(ROWS, torch.float32, torch.device(device))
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
            recorder.expect("tokens", [BatchSegment(key, 0, 0, 4)])
            hidden.copy_(batch)
            forward()
            buffers.drain(recorder)
    for key, batch in enumerate(batches):
        assert_delivered(step_outputs[key], 3 * batch, {key: 0})


def test_draining_keeps_no_graph_for_autograd():
    norm, seen = torch.nn.RMSNorm(WIDTH), []
    norm.register_forward_hook(lambda module, args, output: seen.append(output.requires_grad))
    recorder = Recorder({"final": ColumnShard()}, [].append, Operations(norm=norm))
    recorder.open(CapturePlan(1, [CaptureSpec(("final",), np.arange(4).tobytes(), (Op("norm"),))], 0))
    buffers = CaptureBuffers(ROWS, torch.float32, torch.device("cpu"))
    buffers.add("final", WIDTH).fill_(1)
    with recorder.step():
        recorder.expect("tokens", [BatchSegment(1, 0, 0, 4)])
        buffers.drain(recorder)
    assert seen == [False]


@pytest.mark.parametrize(("memory", "dtype"), [(1 << 30, torch.float32), (1 << 10, torch.bfloat16)])
def test_the_output_head_is_converted_once_if_the_device_has_room(memory, dtype, monkeypatch):
    monkeypatch.setattr("vlmtap.actors.worker.operations.total_memory", lambda device: memory)
    weight, rows = torch.randn(99, WIDTH).bfloat16(), torch.randn(ROWS, WIDTH)
    head = Operations(output=OutputHead(weight, None, 0, 99, 1, None, torch.clone)).with_float32_head().output
    assert head.weight.dtype == dtype
    torch.testing.assert_close(head.logits(rows), rows @ weight.float().T)


@needs_gpu
def test_a_float32_convolution_is_not_rounded_to_tf32():
    device_module.use_full_float32()
    pixels, weight = torch.randn(4, 64, 56, 56), torch.randn(256, 64, 14, 14) / 112
    exact = torch.conv2d(pixels.double(), weight.double(), stride=14)
    torch.testing.assert_close(
        torch.conv2d(pixels.cuda(), weight.cuda(), stride=14).cpu().double(), exact, atol=1e-4, rtol=0
    )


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


CHAINS = [
    "all:mean",
    "all:max",
    "all",
    "all+norm+logits+softmax+top2",
    "all+head[sae]+max",
    "all+logits+l2+sum",
]


@pytest.mark.parametrize("chain", [*CHAINS, "logprob", "attention"])
def test_a_step_holds_a_bounded_share_of_its_rows_on_the_device(chain, monkeypatch):
    slice_bytes, points, batch = 1 << 14, ("layer.0", "layer.1"), torch.ones(1024, 64)
    bound = device_module.PEAK_BYTES * slice_bytes // device_module.SLICE_BYTES
    monkeypatch.setattr(device_module, "SLICE_BYTES", slice_bytes)

    def to_another_memory(tensors):
        packed = pack(tensors)
        with torch._C._DisableTorchDispatch():
            return packed.numpy().copy(), None

    monkeypatch.setattr(device_module, "download", to_another_memory)
    weight, bias, cache = (
        torch.ones(128, 64, dtype=torch.bfloat16),
        torch.ones(128),
        torch.ones(65, 1, 16, 32),
    )
    head = Head(weight.float(), bias, threshold=bias, top=3)
    operations = Operations({"sae": head}, torch.clone, OutputHead(weight, None, 0, 128, 2, 30, torch.clone))
    tables = BlockTables(16, lambda key: np.arange(64))
    layer = AttentionLayer(2, 32, lambda blocks: cache[blocks].transpose(1, 2).flatten(2, 3), tables, 1, 5, 9)
    rows, step_outputs = np.arange(1024).tobytes(), []
    if chain in CHAINS:
        tap = parse_tap(f"final:{chain}")
        spec = CaptureSpec(points, rows, tap.ops)
    else:
        spec = {
            "logprob": CaptureSpec(points, rows, targets=bytes(8 * 1024)),
            "attention": CaptureSpec(points, np.arange(1000, 1024).tobytes(), (Op("mean"),), keys=rows),
        }[chain]
    recorder = Recorder(
        dict.fromkeys(points, ColumnShard()), step_outputs.append, operations, None, lambda _: layer
    )
    recorder.open(CapturePlan(1, [spec], 0))
    with PeakBytes(batch, weight, head.weight, cache) as memory, recorder.step():
        recorder.expect("tokens", [BatchSegment(1, 0, 0, 1024)])
        for point in points:
            recorder.record(point, batch, batch)
    delivered = sum(
        row_range.count * len(tensor_info.members)
        for tensor_info, row_range, _ in step_outputs[0].row_ranges()
    )
    assert delivered == 2 * len(spec.rows) // 8
    assert slice_bytes < memory.peak <= bound < batch.nbytes


@on_each_device
@pytest.mark.parametrize("holds", [True, False])
def test_a_condition_on_the_device_is_read_with_the_rows(device, holds):
    recorder, step_outputs = recording([1])
    batch = torch.randn(ROWS, WIDTH, device=device)
    with recorder.step():
        recorder.expect("tokens", [BatchSegment(1, 0, 0, 4)])
        recorder.record("final", batch)
        recorder.fail_if(torch.tensor(holds, device=device), "wrong", ["final"])
    step_outputs[0].synchronize()
    assert_delivered(step_outputs[0], batch, {1: 0})
    assert {failure.cause for failure in step_outputs[0].failures} == ({"wrong"} if holds else set())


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
    recorder, step_outputs = recording([1])
    batch = torch.randn(ROWS, WIDTH, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with recorder.step():
            recorder.expect("tokens", [BatchSegment(1, 0, 0, 4)])
            recorder.record("final", batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_delivered(step_outputs[0], batch, {1: 0})
