"""The Serve applications: an engine alone, for a job, and an engine behind the HTTP ingress."""

import io
import logging
import socket
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout, suppress
from typing import Any, TextIO

import ray
from ray import serve
from ray.serve import Application
from ray.serve.handle import DeploymentHandle

from vlmtap.actors.planning.plan import EnginePlan, plan_engine
from vlmtap.deployments.autoscaling import scaling
from vlmtap.deployments.cluster import connect
from vlmtap.deployments.ingress.deployment import bind_ingress
from vlmtap.deployments.metrics import metrics_urls
from vlmtap.deployments.nodes import cluster_has_gpus, cluster_runs_bfloat16
from vlmtap.deployments.placement import cluster_nodes, place
from vlmtap.deployments.proxy import cluster_started_by_serve_run
from vlmtap.deployments.replica import EngineReplica
from vlmtap.deployments.service_settings import ServiceSettings
from vlmtap.deployments.status import ENGINE, POLL_EVERY_S, STAGE, StatusMonitor, engine_state, follow
from vlmtap.errors import UsageError
from vlmtap.types.settings import EditSettings, EngineSettings, Settings, take_settings

APP_NAME = "vlmtap"

_CONTROLLER = {"name": "SERVE_CONTROLLER_ACTOR", "namespace": "serve"}


class _Taps(Settings):
    taps: tuple[str, ...] | None = None


def build_engine(plan: EnginePlan, serves_http: bool = False) -> Application:
    placement = place(plan, cluster_nodes())
    engine = serve.deployment(
        EngineReplica,
        name=ENGINE,
        # Serve replaces a replica after three failed checks.
        health_check_period_s=1,
        # A replica whose cores are all in one long step is slow to answer, not dead.
        health_check_timeout_s=300,
        # Loading takes minutes, and what fails once fails again.
        max_constructor_retry_count=1,
        graceful_shutdown_wait_loop_s=0.2,
        logging_config={"enable_access_log": False},
        **scaling(plan.settings, plan.info.batch_size if serves_http else None),
        **placement.options,
    )
    return engine.bind(plan, spans_nodes=placement.spans_nodes)


def build_service(plan: EnginePlan, service_settings: ServiceSettings) -> Application:
    return bind_ingress(build_engine(plan, serves_http=True), plan.info, service_settings)


def build(args: dict[str, Any]) -> Application:
    """The entry point of a Serve config file. `args` holds engine settings, service settings and `taps`."""
    known = {
        *EngineSettings.model_fields,
        *ServiceSettings.model_fields,
        *EditSettings.model_fields,
        *_Taps.model_fields,
    }
    for name in args:
        if name in ("host", "port"):
            raise UsageError(f"Serve takes {name} from the config's http_options; move it there")
        if name not in known:
            raise UsageError(f"unknown argument {name!r}; use {', '.join(sorted(known - {'host', 'port'}))}")
    engine_settings = take_settings(EngineSettings, args)
    service_settings = take_settings(ServiceSettings, args)
    taps = take_settings(_Taps, args).taps
    if not ray.is_initialized():
        raise UsageError("the application is built on its cluster; give `serve run` a config file")
    if not (service_settings.api_key or service_settings.no_api_key or cluster_started_by_serve_run()):
        raise UsageError(
            "the service has no API key, and a cluster that was already running cannot see VLMTAP_API_KEY in "
            "the shell of `serve run` or `serve deploy`; set it for `ray start` or in the application's "
            "runtime_env, or give the argument no_api_key: true"
        )
    return build_service(
        _plan_service(engine_settings, taps, take_settings(EditSettings, args)), service_settings
    )


def deploy(
    application: Application, name: str, route_prefix: str | None = None, console: TextIO | None = None
) -> DeploymentHandle:
    """`serve.run`, which ends at the first replica that fails to start, with its cause in one line.

    Each stage of an engine's start is printed on `console`.
    """
    handle = start_deploying(application, name, route_prefix)
    wait_until_deployed(name, console)
    return handle


def start_deploying(application: Application, name: str, route_prefix: str | None = None) -> DeploymentHandle:
    target = serve.RunTarget(application, name=name, route_prefix=route_prefix)
    (handle,) = serve.run_many([target], wait_for_applications_running=False)
    return handle


def wait_until_deployed(name: str, console: TextIO | None) -> None:
    monitor, shown = StatusMonitor(name), {None}
    while not (now := monitor.poll()).deployed:
        if now.failure:
            raise now.failure
        if console and (stage := engine_state(name).get(STAGE)) not in shown:
            shown.add(stage)
            print(f"  {stage}", file=console, flush=True)
        time.sleep(POLL_EVERY_S)


def serve_forever(
    engine_settings: EngineSettings,
    service_settings: ServiceSettings,
    taps: Sequence[str] | None = None,
    verbose: bool = False,
    edit_settings: EditSettings | None = None,
) -> None:
    """Serve until Ctrl-C, SIGTERM or an engine that cannot be restarted, then stop what was started."""
    host, port = service_settings.host, service_settings.port
    if not service_settings.is_safe_on(host):
        raise UsageError(
            f"other machines can reach {host}, and the service has no API key; "
            "set VLMTAP_API_KEY, or give --no-api-key to let anyone call it"
        )
    _check_port(host, port)
    with ExitStack() as until_disconnected, connect(verbose=verbose):
        if not verbose:
            logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
        application = build_service(_plan_service(engine_settings, taps, edit_settings), service_settings)
        _start_serve(host, port)
        try:
            print(f"Loading {engine_settings.model}", file=sys.stderr)
            deploy(application, APP_NAME, route_prefix="/", console=sys.stderr)
            print(f"Metrics at {', '.join(metrics_urls())}", file=sys.stderr)
            # A signal is how a service that runs is meant to end.
            with suppress(KeyboardInterrupt, SystemExit):
                print(f"Serving at http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
                follow(APP_NAME, threading.Event(), needs_every_replica=False)
        finally:
            if not verbose:
                # Serve stops by killing its controller, which Ray then reports as a failure.
                until_disconnected.enter_context(redirect_stdout(io.StringIO()))
            _stop_serve()
    print("Stopped", file=sys.stderr)


def _plan_service(
    settings: EngineSettings, taps: Sequence[str] | None, edit_settings: EditSettings | None
) -> EnginePlan:
    gpu = cluster_has_gpus()
    bfloat16 = cluster_runs_bfloat16(settings, gpu)
    return plan_engine(
        settings,
        taps or None,
        generate=not taps,
        gpu=gpu,
        bfloat16=bfloat16,
        edit_settings=edit_settings,
        open_to_edits=True,
    )


def _check_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise UsageError(
            f"cannot listen on {host}:{port}: {reason}; choose another --port or --host"
        ) from None


def _start_serve(host: str, port: int) -> None:
    # A cluster has one HTTP address, and Serve ignores a second one with only a warning.
    if _CONTROLLER in ray.util.list_named_actors(all_namespaces=True):
        raise UsageError(
            "Serve already runs on this Ray cluster; add vlmtap to its config file, stop it with "
            "`serve shutdown`, or set RAY_ADDRESS=local for a cluster of its own"
        )
    serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port})


def _stop_serve() -> None:
    if serve.status().applications.keys() - {APP_NAME}:
        serve.delete(APP_NAME)
    else:
        serve.shutdown()
