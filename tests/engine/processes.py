"""Starts test engines from a fork server.

A spawned engine spends most of its start importing vLLM, once in each process. The whole-job tests
still spawn.
"""

import os
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing import context, forkserver
from unittest import mock

from tests.engine import like_gpu

forkserver.set_forkserver_preload(["tests.engine.preload"])


class _Process(context.ForkServerProcess):
    def __init__(self, gpu_paths, **kwargs):
        super().__init__(**kwargs)
        self._environment, self._gpu_paths = dict(os.environ), gpu_paths

    def run(self):
        os.environ.update(self._environment, VLLM_WORKER_MULTIPROC_METHOD="fork")
        with ExitStack() as paths:
            if self._gpu_paths:
                paths.enter_context(like_gpu.configuring())
                paths.enter_context(like_gpu.running())
            super().run()


@contextmanager
def starting_engines(gpu_paths=False):
    """With `gpu_paths`, a CPU engine takes those of like_gpu.py."""
    server = mock.Mock(wraps=context.ForkServerContext(), Process=partial(_Process, gpu_paths))
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    with (
        mock.patch("vllm.v1.engine.utils.get_mp_context", lambda: server),
        mock.patch.dict(os.environ, {"PYTHONPATH": root}),
        like_gpu.configuring() if gpu_paths else ExitStack(),
    ):
        yield
