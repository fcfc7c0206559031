"""Starts, finds and watches the Serve application that a job feeds: its own, or a running service."""

import hashlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ray import serve
from ray.exceptions import RayTaskError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from vlmtap.deployments.app import start_deploying
from vlmtap.deployments.ray_errors import REPLICA_LOST
from vlmtap.deployments.status import ENGINE, POLL_EVERY_S, StatusMonitor, engine_handle, follow
from vlmtap.errors import UnavailableError, UsageError, VlmtapError
from vlmtap.store import open_location
from vlmtap.types.engine_info import EngineInfo
from vlmtap.types.record import PreparedInput
from vlmtap.types.request import Request

_JOB_PREFIX = "vlmtap-job-"
_ANSWER_TIMEOUT_S = 900
_JOIN_TIMEOUT_S = 10


def describe_service(app: str) -> EngineInfo:
    applications = serve.status().applications
    services = sorted(name for name, status in applications.items() if ENGINE in status.deployments)
    if app not in services:
        hint = f"it has {', '.join(services)}" if services else "set RAY_ADDRESS to the service's cluster"
        raise UsageError(f"the Ray cluster has no vlmtap service named {app!r}; {hint}")
    return _call_replica(app, lambda engine: engine.describe.remote())


def prepared_input(app: str, request: Request) -> PreparedInput:
    """Has the application's engine preprocess a request, without running the model."""
    return _call_replica(app, lambda engine: engine.prepared_input.remote(request))


def _call_replica(app: str, call: Callable[[DeploymentHandle], Any]) -> Any:
    """Calls any one replica and returns its answer. It waits while a replica is being replaced."""
    monitor, deadline = StatusMonitor(app), time.monotonic() + _ANSWER_TIMEOUT_S
    response = call(engine_handle(app))
    while time.monotonic() < deadline:
        if (now := monitor.poll()).failure and now.unrecoverable and now.down:
            response.cancel()
            raise now.failure
        try:
            return response.result(timeout_s=POLL_EVERY_S)
        except TimeoutError:
            pass
        except (*REPLICA_LOST, BackPressureError, DeploymentUnavailableError, UnavailableError):
            time.sleep(POLL_EVERY_S)
            response = call(engine_handle(app))
        except RayTaskError as error:
            if isinstance(error.cause, VlmtapError):
                raise error.cause from None
            raise
    raise UnavailableError(f"service {app!r} has no running engine; see `serve status`")


@contextmanager
def watched(app: str, stop: Callable[[VlmtapError], None]) -> Iterator[None]:
    """While the block lasts, call `stop` from another thread if the engines cannot be restarted."""
    done = threading.Event()

    def monitor() -> None:
        try:
            # A service's other engines are enough. A job's own would be restarted until it ends.
            follow(app, done, needs_every_replica=app.startswith(_JOB_PREFIX))
        except VlmtapError as error:
            stop(error)

    thread = threading.Thread(target=monitor, name="engines", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(_JOIN_TIMEOUT_S)


def delete_leftovers(output: str) -> None:
    """Delete the engines of a killed job on `output`. Call it only while holding that output's lease."""
    for app in serve.status().applications:
        if app.startswith(_prefix(output)):
            _delete(app)


@contextmanager
def own_engines(application: serve.Application, output: str) -> Iterator[str]:
    """Run `application` with no HTTP route for as long as the block lasts. Yields its name as it starts."""
    app = _prefix(output) + secrets.token_hex(4)
    serve.start(proxy_location="Disabled")
    try:
        start_deploying(application, app)
        yield app
    except (KeyboardInterrupt, SystemExit):
        serve.delete(app, _blocking=False)
        raise
    except Exception:
        _delete(app)
        raise
    _delete(app)


def _prefix(output: str) -> str:
    return f"{_JOB_PREFIX}{hashlib.sha256(open_location(output).url.encode()).hexdigest()[:12]}-"


def _delete(app: str) -> None:
    serve.delete(app)
    status = serve.status()
    # Serve's proxy setting is fixed when it starts, so leaving it up would deny a later service its port.
    if not status.proxies and not status.applications:
        serve.shutdown()
