"""A process that imports torch and transformers while its parent plans an engine.

It then forks the preparers' parent, and becomes vLLM's engine core. This module imports neither library.
"""

import gc
import multiprocessing
import os
import pickle
import signal
import socket
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from multiprocessing import reduction, resource_tracker, spawn
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import psutil
from setproctitle import setproctitle

from vlmtap.actors.warnings_filter import silence_harmless_warnings
from vlmtap.patching import environment, replaced

CHECKPOINT_MODULE = "vlmtap.actors.checkpoints.resolve"
"""Importing it brings in the parts of transformers that every engine needs."""

_NAME = "EngineCore"
_MODULES = ("torch", CHECKPOINT_MODULE, "vlmtap.actors.preprocess.preparer")

CPU_ALLOCATOR = {
    # glibc would hand each activation back to the kernel, and fault its pages in again for the next layer.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(512 << 20),
    "THP_MEM_ALLOC_ENABLE": "1",  # PyTorch then asks for huge pages, from which weights are read faster.
}

_READ_AT_START = CPU_ALLOCATOR | {
    # An idle thread spins through the Python between two operations, but not for a whole time slice, which
    # would stall a busy machine.
    "GOMP_SPINCOUNT": "30000",
    # A process that has threads, or has started CUDA, cannot fork safely.
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # vLLM sets it too, but only as it is imported.
}

one_start_at_a_time = threading.Lock()
"""Held by whoever changes this process's environment for the processes that it starts."""


class PreloadedProcess:
    """Runs functions in the order of the calls, each in the environment that this process had at the call."""

    def __init__(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = _start(theirs)

    def call(self, function: Callable[..., object], *args: object) -> None:
        """Run a function there, without waiting for it. If it raises, the process ends."""
        with suppress(ConnectionError):  # Whoever waits for the process reports its death.
            # vLLM has told this pickler how to send a config whose class is a checkpoint's own code.
            self._connection.send((dict(os.environ), bytes(reduction.ForkingPickler.dumps((function, args)))))

    def fork(self, function: Callable[..., object], *args: object) -> socket.socket:
        """Run `function(socket, *args)` in a fork that leads a new process group. Returns the other end."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, suppress(ConnectionError):
            self.call(_Fork(pickle.dumps((function, args))))
            reduction.send_handle(self._connection, theirs.fileno(), None)
        return ours

    def finish(self) -> None:
        """Let the process end after its last call."""
        self._connection.close()

    def kill(self) -> None:
        """Kill the process and its forks. A starting engine ignores SIGTERM until its model has loaded."""
        forks = []
        if self.process.is_alive():
            with suppress(psutil.NoSuchProcess):
                forks = psutil.Process(self.process.pid).children(recursive=True)
        self.process.kill()
        for fork in forks:
            with suppress(psutil.NoSuchProcess):
                fork.kill()

    def close(self) -> None:
        self.finish()
        self.kill()
        self.process.join()


def import_modules(*names: str) -> None:
    """Import with the garbage collector off, which would take a fifth of the time, and quietly."""
    silence_harmless_warnings()
    collecting = gc.isenabled()
    gc.disable()
    try:
        for name in names:
            import_module(name)
    finally:
        if collecting:
            gc.enable()


def end_with_parent() -> None:
    """Exit when the parent dies. The thread that waits holds no lock that a fork could inherit."""

    def wait() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=wait, name="vlmtap-parent", daemon=True).start()


def _start(connection: Connection) -> BaseProcess:
    process = multiprocessing.get_context("spawn").Process(target=run_calls, args=(connection,), name=_NAME)
    resource_tracker.ensure_running()  # Started later, it would unblock SIGINT.
    # The engine's processes inherit this, and so outlive Ctrl-C or a notebook's interrupt.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        with (
            environment(_READ_AT_START | dict(os.environ)),
            replaced(spawn, "get_preparation_data", partial(_without_script, spawn.get_preparation_data)),
        ):
            process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return process


def _without_script(prepare: Callable[[str], dict[str, Any]], process: str) -> dict[str, Any]:
    """A spawned process runs its parent's script again, unless that has a `__main__` guard."""
    return {key: value for key, value in prepare(process).items() if process != _NAME or "_main_" not in key}


def run_calls(connection: Connection) -> None:
    """The main function of a preloaded process."""
    # A process can change its title later only if it first does so before its environment changes.
    setproctitle("vlmtap::Preloaded")
    # Under any other method, each lock is a named semaphore, which a killed process would leave behind.
    multiprocessing.set_start_method("fork", force=True)
    import_modules(*_MODULES)
    while True:
        gc.freeze()  # Collecting would copy every page that a fork shares with this process.
        try:
            variables, message = connection.recv()
        except (EOFError, ConnectionError):
            os._exit(0)  # Unloading the modules would take seconds.
        _adopt(variables)
        function, args = pickle.loads(message)
        if isinstance(function, _Fork):
            function(connection)
        else:
            function(*args)


def _adopt(variables: Mapping[str, str]) -> None:
    import torch

    os.environ.update(variables)
    if threads := variables.get("OMP_NUM_THREADS", "").partition(",")[0]:
        torch.set_num_threads(int(threads))  # OpenMP read the variable when torch was imported.


class _Fork:
    """A call to run in a fork. Its socket follows it on the connection."""

    def __init__(self, message: bytes) -> None:
        self._message = message

    def __call__(self, connection: Connection) -> None:
        with socket.socket(fileno=reduction.recv_handle(connection)) as control:
            if os.fork():
                return
            try:
                os.setpgid(0, 0)
                # An inherited pipe would hide this process's parent's death from those who wait for it.
                os.closerange(3, control.fileno())
                os.closerange(control.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
                function, args = pickle.loads(self._message)
                function(control, *args)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
