"""The Serve application that a job feeds: one of its own, or one that is already running."""

import hashlib
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from ray import serve
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from vlmtap.deployments.app import deploy
from vlmtap.errors import UnavailableError, UsageError
from vlmtap.service import EngineInfo

_DEPLOYMENT = "engine"
_DESCRIBE_TIMEOUT_S = 900


def engine_handle(app: str) -> DeploymentHandle:
    return serve.get_deployment_handle(_DEPLOYMENT, app)


def describe_service(app: str) -> EngineInfo:
    applications = serve.status().applications
    services = sorted(name for name, status in applications.items() if _DEPLOYMENT in status.deployments)
    if app not in services:
        hint = f"it has {', '.join(services)}" if services else "set RAY_ADDRESS to the service's cluster"
        raise UsageError(f"the Ray cluster has no vlmtap service named {app!r}; {hint}")
    try:
        return engine_handle(app).describe.remote().result(timeout_s=_DESCRIBE_TIMEOUT_S)
    except (TimeoutError, DeploymentUnavailableError):
        raise UnavailableError(f"service {app!r} has no running engine; see `serve status`") from None


def delete_leftovers(output: str) -> None:
    """Delete the engines of a killed job on `output`. Call it only while holding that output's lease."""
    for app in serve.status().applications:
        if app.startswith(_prefix(output)):
            _delete(app)


@contextmanager
def own_engines(application: serve.Application, output: str) -> Iterator[str]:
    """Run `application` with no HTTP route for as long as the block lasts. Yields its name."""
    app = _prefix(output) + secrets.token_hex(4)
    serve.start(proxy_location="Disabled")
    try:
        deploy(application, app)
        yield app
    except (KeyboardInterrupt, SystemExit):
        serve.delete(app, _blocking=False)
        raise
    except Exception:
        _delete(app)
        raise
    _delete(app)


def _prefix(output: str) -> str:
    return f"vlmtap-job-{hashlib.sha256(output.encode()).hexdigest()[:12]}-"


def _delete(app: str) -> None:
    serve.delete(app)
    status = serve.status()
    # Serve's proxy setting is fixed when it starts, so leaving it up would deny a later service its port.
    if not status.proxies and not status.applications:
        serve.shutdown()
