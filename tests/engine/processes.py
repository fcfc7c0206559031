"""Starts test engines from a fork server, and lets a CPU run what GPU users get.

A spawned engine spends most of its start importing vLLM, once in each process. The whole-job tests
still spawn. V2 runs with its real Triton kernels, interpreted.
"""

import os
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing import context, forkserver
from unittest import mock

from tests.engine import like_gpu

_serving = {"v2": None}


class _Process(context.ForkServerProcess):
    def __init__(self, overlap, gpu_paths, **kwargs):
        super().__init__(**kwargs)
        self._environment, self._overlap, self._gpu_paths = dict(os.environ), overlap, gpu_paths

    def run(self):
        os.environ.update(self._environment, VLLM_WORKER_MULTIPROC_METHOD="fork")
        with _scheduling(self._overlap), ExitStack() as paths:
            if self._gpu_paths:
                paths.enter_context(like_gpu.configuring())
                paths.enter_context(like_gpu.running())
            super().run()


@contextmanager
def starting_engines(v2, overlap, gpu_paths=False):
    if _serving["v2"] != v2:  # Triton decides at import whether it interprets.
        forkserver._forkserver._stop()
        forkserver.set_forkserver_preload(["tests.engine.preload"])
        _serving["v2"] = v2
    server = mock.Mock(wraps=context.ForkServerContext(), Process=partial(_Process, overlap, gpu_paths))
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    flags = {"VLLM_USE_V2_MODEL_RUNNER": str(int(v2)), "TRITON_INTERPRET": str(int(v2)), "PYTHONPATH": root}
    with (
        mock.patch("vllm.v1.engine.utils.get_mp_context", lambda: server),
        mock.patch("vllm.config.vllm.HAS_TRITON", v2),
        mock.patch.dict(os.environ, flags),
        _scheduling(overlap),
        like_gpu.configuring() if gpu_paths else ExitStack(),
    ):
        yield


def _scheduling(overlap):
    """vLLM turns async scheduling off on a CPU, whenever it checks a config."""
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config

    def update_and_restore(config):
        update(config)
        config.scheduler_config.async_scheduling = True

    if not overlap:
        return ExitStack()
    return mock.patch.object(CpuPlatform, "check_and_update_config", staticmethod(update_and_restore))
