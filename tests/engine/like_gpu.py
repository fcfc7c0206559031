"""Has a CPU engine take the paths that a GPU takes: piecewise graphs, padding, batched towers and profiling.

Streams, graph pools, NCCL and fused kernels cannot be imitated.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

GRAPH_SIZES = [1, 2, 4, 8, 16, 48, 64]


class ReplayedGraph:
    """Like a CUDA graph, it ignores its arguments, and reads and writes the tensors of its first call."""

    replays = 0

    def __init__(self, runnable, **_):
        self.runnable, self._captured = runnable, {}

    def __getattr__(self, name):
        return getattr(self.runnable, name)

    def __call__(self, *args):
        from vllm.config import CUDAGraphMode
        from vllm.forward_context import get_forward_context

        step = get_forward_context()
        if step.cudagraph_runtime_mode != CUDAGraphMode.PIECEWISE:
            return self.runnable(*args)
        if step.batch_descriptor not in self._captured:
            self._captured[step.batch_descriptor] = args, self.runnable(*args)
            return self._captured[step.batch_descriptor][1]
        args, outputs = self._captured[step.batch_descriptor]
        for static, new in zip(tree_leaves(outputs), tree_leaves(self.runnable(*args)), strict=True):
            if isinstance(static, torch.Tensor):
                static.copy_(new)
        ReplayedGraph.replays += 1
        return outputs


@contextmanager
def configuring():
    """For every process that builds or checks vLLM's config."""
    from vllm.config import CompilationMode, CUDAGraphMode

    from vlmtap.actors.vllm.cpu.platform import TorchCpuPlatform

    update = TorchCpuPlatform.check_and_update_config

    def update_with_graphs(config):
        update(config)
        if (compilation := config.compilation_config).mode == CompilationMode.VLLM_COMPILE:
            compilation.cudagraph_mode = CUDAGraphMode.PIECEWISE
            if not compilation.cudagraph_capture_sizes:  # vLLM resolves a config more than once.
                compilation.cudagraph_capture_sizes = GRAPH_SIZES
                compilation.max_cudagraph_capture_size = GRAPH_SIZES[-1]

    with mock.patch.multiple(
        TorchCpuPlatform,
        check_and_update_config=staticmethod(update_with_graphs),
        support_static_graph_mode=staticmethod(lambda: True),
        get_static_graph_wrapper_cls=staticmethod(lambda: f"{__name__}.ReplayedGraph"),
        get_global_graph_pool=staticmethod(lambda: None),
        create=True,
    ):
        yield


@contextmanager
def running():
    """For the engine's own processes."""
    from vllm.v1.worker.gpu import cudagraph_utils

    from vlmtap.actors.vllm import encoder, request_metadata
    from vlmtap.actors.vllm.worker import CaptureWorker

    stats, batches = CaptureWorker.capture_stats, [0]

    def read_metadata(batch):
        batches.append(len(batch))
        return request_metadata.read_image_metadata(batch)

    def more_stats(worker):
        return stats(worker) | {"replays": ReplayedGraph.replays, "most_images": max(batches)}

    with ExitStack() as patches:
        for owner, name, value in [
            (cudagraph_utils, "graph_capture", lambda *_: nullcontext(SimpleNamespace(stream=None))),
            (encoder, "read_image_metadata", read_metadata),
            (CaptureWorker, "capture_stats", more_stats),
        ]:
            patches.enter_context(mock.patch.object(owner, name, value))
        yield
