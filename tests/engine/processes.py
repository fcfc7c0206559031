"""Starts test engines from a fork server, which has imported vLLM once for all of them.

The whole-job tests start theirs as users do.
"""

import os
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing import context, forkserver
from unittest import mock

import psutil

from tests.engine import like_gpu
from vlmtap.actors import preloaded
from vlmtap.actors.vllm import cpu

forkserver.set_forkserver_preload(["tests.engine.preload"])

# The server imports vLLM before any engine has set these.
_AS_AN_ENGINE = {"CUDA_VISIBLE_DEVICES": "-1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1", cpu.FORCE_VARIABLE: "1"}


def _run_calls(gpu_paths, connection):
    with ExitStack() as paths:
        if gpu_paths:
            paths.enter_context(like_gpu.configuring())
            paths.enter_context(like_gpu.running())
        preloaded.run_calls(connection)


def _start(gpu_paths, connection):
    process = context.ForkServerProcess(target=_run_calls, args=(gpu_paths, connection), name="EngineCore")
    process.start()
    return process


def shared_memory(processes):
    """The files in /dev/shm that they have mapped, including those that have lost their name."""
    paths = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            paths |= {area.path for area in process.memory_maps()}
    return {path for path in paths if path.startswith("/dev/shm/")}


@contextmanager
def starting_engines(gpu_paths=False):
    """With `gpu_paths`, a CPU engine takes those of like_gpu.py."""
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    with (
        mock.patch.object(preloaded, "_start", partial(_start, gpu_paths)),
        mock.patch.dict(os.environ, _AS_AN_ENGINE | {"PYTHONPATH": root}),
        like_gpu.configuring() if gpu_paths else ExitStack(),
    ):
        yield
