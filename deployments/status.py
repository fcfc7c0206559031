"""Monitors a Serve application, since Serve itself retries a failed start for ever, in silence."""

import logging
import re
import threading
from dataclasses import dataclass

import ray
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import DeploymentStatusOverview

from vlmtap.deployments.cluster_state import ClusterState
from vlmtap.errors import UsageError, VlmtapError

ENGINE = "engine"
"""The name of the engine's deployment."""
STAGE = "stage"
"""The key under which a starting replica notes what it is doing."""
POLL_EVERY_S = 0.5

_POLL_HEALTHY_EVERY_S = 2
"""A poll takes 30 ms of a core, for which an engine on a CPU has to wait."""
_RESTART_TRIES = 3
"""A restart may fail for a reason that passes, as when the dead engine still holds its GPU."""
_POLLS_TO_GIVE_UP = 10
_FAILED_START = re.compile(r"failed to start.*?Error:\n(.*)", re.DOTALL)
_FRAME = '\n  File "'
_EXCEPTION = re.compile(r"^([\w.<>]+)(?:: |$)(.*)", re.MULTILINE | re.DOTALL)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AppStatus:
    running: int
    """The number of engines that take requests."""
    deployed: bool
    """Every replica of the application runs."""
    unhealthy: bool = False
    failure: VlmtapError | None = None
    """Why the last start failed, until another succeeds."""
    unrecoverable: bool = False
    """Starting again will not help."""
    down: bool = False
    """The deployment that fails has no replica running."""


class StatusMonitor:
    def __init__(self, app: str) -> None:
        self._app = app
        self._starts: dict[str, _StartHistory] = {}

    def poll(self) -> AppStatus:
        try:
            status = serve.status().applications.get(self._app)
        except RayActorError:  # A controller that crashes is restarted, so this one was shut down.
            status = None
        if status is None:
            gone = VlmtapError(f"the Serve application {self._app!r} was deleted; start it again")
            return AppStatus(0, False, failure=gone, unrecoverable=True, down=True)
        for name, deployment in status.deployments.items():
            self._starts.setdefault(name, _StartHistory(self._app, name)).update(deployment)
        running = self._starts[ENGINE].running if ENGINE in self._starts else 0
        unhealthy = status.status == "UNHEALTHY"
        failing = [starts for starts in self._starts.values() if starts.failure]
        if not failing and status.status == "DEPLOY_FAILED":
            messages = [status.message, *(deployment.message for deployment in status.deployments.values())]
            cause = " ".join(" ".join(messages).split())
            return AppStatus(
                running, False, failure=VlmtapError(f"Serve could not deploy the engine: {cause}")
            )
        if not failing:
            return AppStatus(running, status.status == "RUNNING", unhealthy)
        worst = max(failing, key=lambda starts: (starts.unrecoverable, not starts.running))
        return AppStatus(running, False, unhealthy, worst.failure, worst.unrecoverable, not worst.running)


def follow(app: str, until: threading.Event, needs_every_replica: bool) -> None:
    """Warn of each engine that stops or fails to start, and raise the cause once there is no way on."""
    monitor = StatusMonitor(app)
    last, last_warning = AppStatus(1, True), ""
    while not until.is_set():
        now = monitor.poll()
        if now.failure and now.unrecoverable and (now.down or needs_every_replica):
            raise now.failure
        if now.running < last.running and now.unhealthy:
            cause = engine_state(app).get("death") or "an engine's replica was lost"
            _log.warning("Starting another engine, because %s", cause)
        if now.failure and str(now.failure) != last_warning:
            _log.warning("Trying again, because %s", now.failure)
        last, last_warning = now, str(now.failure or "")
        until.wait(_POLL_HEALTHY_EVERY_S if now.deployed else POLL_EVERY_S)


def engine_handle(app: str) -> DeploymentHandle:
    return serve.get_deployment_handle(ENGINE, app)


def engine_state(app: str) -> ClusterState:
    """Returns the state in which a replica records its `STAGE`, and under `death` why it is unhealthy."""
    return ClusterState(f"engines of {app}")


class _StartHistory:
    """One deployment's failed starts since its last good one."""

    def __init__(self, app: str, name: str) -> None:
        self._app, self._name = app, name
        self._actors: set[str] = set()
        self._deaths = 0
        self._reports: set[str] = set()
        self._last_report = ""
        self._polls_without_replicas = 0
        self.running = 0
        self.failure: VlmtapError | None = None

    @property
    def unrecoverable(self) -> bool:
        serve_gave_up = self._polls_without_replicas >= _POLLS_TO_GIVE_UP
        tries = max(len(self._reports), self._deaths)
        return isinstance(self.failure, UsageError) or tries >= _RESTART_TRIES or serve_gave_up

    def update(self, status: DeploymentStatusOverview) -> None:
        running = status.replica_states.get("RUNNING", 0)
        if running > self.running or status.status == "HEALTHY":
            self._reports, self._actors, self._deaths, self.failure = set(), set(), 0, None
        self.running = running
        # A traceback names its process, so no two starts give the same.
        if (found := _FAILED_START.search(status.message)) and found[1] != self._last_report:
            self._last_report = found[1]
            self._reports.add(found[1])
            self.failure = _start_error(self._name, found[1])
        if self.failure and _FRAME not in self._last_report:  # Every killed process gives the same report.
            actors = _replica_actors(self._app, self._name)
            self._actors, self._deaths = actors, self._deaths + len(self._actors - actors)
        self._polls_without_replicas = 0 if status.replica_states else self._polls_without_replicas + 1


def _replica_actors(app: str, deployment: str) -> set[str]:
    names = (actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True))
    return {name for name in names if f"::{app}#{deployment}#" in name}


def _start_error(deployment: str, report: str) -> VlmtapError:
    """Rebuilds an error from Serve's report, which is a traceback or says that the process died."""
    kind, cause = VlmtapError, report
    if _FRAME in report and (found := _EXCEPTION.search(report, report.rindex(_FRAME))):
        name, cause = found[1], found[2].strip() or found[1]
        if name == f"{UsageError.__module__}.{UsageError.__name__}":
            kind = UsageError
    elif report.startswith("OutOfMemoryError"):
        cause = "Ray killed it because the node ran out of memory; use a smaller model or a larger node"
    elif report.startswith(("ActorDiedError", "ActorUnavailableError")):
        cause = "its process died, as when memory runs out; Ray's logs may say more"
    return kind(f"the {deployment} did not start: {' '.join(cause.split())}")
