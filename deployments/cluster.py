"""Joining a Ray cluster, or starting one that listens on loopback and reports nothing."""

import json
import logging
import os
import signal
import socket
import stat
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

import psutil
import ray
from ray._common.utils import get_ray_address_file
from ray._private import node, ray_constants

from vlmtap.errors import UsageError, VlmtapError
from vlmtap.patching import environment, replaced

_PRIVATE_CLUSTER = {
    # Despite its name, this switch binds every Ray process to loopback, on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # On a busy machine, Serve would take a proxy that is slow to answer for a dead one.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_output_error_log_if_still_retry": "0",  # Or every clean end of Serve prints an error.
    "VLLM_HOST_IP": "127.0.0.1",
}
_START_TRIES = 3

_log = logging.getLogger(__name__)


@contextmanager
def connect(verbose: bool = False, new: bool = False) -> Iterator[None]:
    """Use the caller's Ray, else the cluster that is running, else a new one. Stops only what it starts."""
    if ray.is_initialized():
        yield
        return
    # Under `uv run`, Ray would upload the working folder and build an environment for each worker.
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    logs = {"log_to_driver": verbose, "logging_level": logging.INFO if verbose else logging.ERROR}
    address = None if new else _running_cluster()
    if address is None:
        with _private_cluster(logs):
            yield
        return
    try:
        _init(address=address, runtime_env=_hub_token(), **logs)
        yield
    finally:
        ray.shutdown()


def _hub_token() -> dict[str, dict[str, str]] | None:
    """Returns a runtime environment with HF_TOKEN, which a running cluster's workers do not inherit."""
    submitted = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env") or {}
    # Ray refuses a variable that `ray job submit` has set too.
    if "HF_TOKEN" not in os.environ or "HF_TOKEN" in submitted.get("env_vars", {}):
        return None
    return {"env_vars": {"HF_TOKEN": os.environ["HF_TOKEN"]}}


def _init(**options: object) -> None:
    """Calls `ray.init`, and removes its native SIGTERM handler, which aborts a clean-up after 3 s."""
    ours = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(**options)
    except SystemExit:
        signal.alarm(0)  # That handler has already run, and set its timer.
        raise
    finally:
        if threading.current_thread() is threading.main_thread():
            # Ray's Python handler raises SystemExit, so a caller with none of its own still cleans up.
            signal.signal(signal.SIGTERM, ours if callable(ours) else signal.getsignal(signal.SIGTERM))


def _running_cluster() -> str | None:
    named = os.environ.get("RAY_ADDRESS")
    if named and named != "auto":
        return None if named == "local" else named
    # `ray start` notes its address in a folder that every user can write to. Joining hands over HF_TOKEN.
    file = get_ray_address_file(None)
    try:
        address = _read_own_file(file)
    except FileNotFoundError:
        return named or None
    if address is None:
        cause = f"{file} names a Ray cluster, but another user may have written it"
        if named:
            raise UsageError(f"{cause}; if you trust that cluster, set RAY_ADDRESS to its HOST:PORT")
        _log.warning("%s, so a private one is started. To join it, set RAY_ADDRESS to its HOST:PORT.", cause)
        return None
    with suppress(OSError, ValueError):  # The file outlives a cluster that was killed.
        host, _, port = address.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), timeout=2).close()
        return address
    return named or None


def _read_own_file(path: str) -> str | None:
    """The file's text, or None unless it is a regular file of this user's that others cannot write."""
    status = os.lstat(path)
    if status.st_uid != os.geteuid() or not stat.S_ISREG(status.st_mode) or status.st_mode & stat.S_IWOTH:
        return None
    with open(path) as file:
        return file.read().strip() if os.path.samestat(status, os.fstat(file.fileno())) else None


@contextmanager
def _private_cluster(logs: Mapping[str, object]) -> Iterator[None]:
    with ExitStack() as running:
        running.enter_context(environment(_PRIVATE_CLUSTER))
        running.enter_context(replaced(ray_constants, "ENABLE_RAY_CLUSTER", False))
        for tries_left in reversed(range(_START_TRIES)):
            try:
                running.enter_context(_started(logs))
                break
            except Exception as error:
                # Ray gives its processes a fixed time to start, and then raises a plain Exception.
                if "timed out" not in str(error).lower():
                    raise
                if not tries_left:
                    raise VlmtapError(
                        f"Ray timed out as it started, {_START_TRIES} times in a row, as happens on a very "
                        "busy machine; free some cores and memory and run the same command again, or run "
                        "`ray start --head` once, and commands will join that cluster"
                    ) from error
                _log.warning("Ray timed out as it started; trying again")
        yield


@contextmanager
def _started(logs: Mapping[str, object]) -> Iterator[None]:
    """Starts Ray once, and ends its processes afterwards, even if the start fails."""
    before = set(psutil.Process().children(recursive=True))
    started: set[psutil.Process] = set()
    try:
        # Without a dashboard, the API server's only job is usage reporting, and even when that
        # is off it asks cloud metadata services who they are. Ray has no switch for it.
        with replaced(node.Node, "start_api_server", lambda *args, **kwargs: None):
            try:
                _init(address="local", include_dashboard=False, **logs)
            finally:
                started = set(psutil.Process().children(recursive=True)) - before
        yield
    finally:
        for process in list(started):
            with suppress(psutil.NoSuchProcess):
                started.update(process.children(recursive=True))
        ray.shutdown()
        # Ray ends its workers, but not the engine processes that they spawned.
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(started, timeout=5)
