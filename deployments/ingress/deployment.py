"""The HTTP API as a Serve deployment that calls the engine by handle."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayTaskError
from ray.serve import Application
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError, ReplicaUnavailableError
from ray.serve.handle import DeploymentHandle, DeploymentResponse

from vlmtap.deployments.ingress.api import build_api
from vlmtap.deployments.ingress.completions.hidden_states import checked_folder, hidden_state_taps
from vlmtap.deployments.ingress.guards import request_capacity
from vlmtap.deployments.ingress.health import EngineHealth
from vlmtap.deployments.ingress.local_files import checked_image_root
from vlmtap.deployments.ingress.stores import checked_root
from vlmtap.deployments.metrics import upload_seconds
from vlmtap.deployments.proxy import keep_to_loopback, proxy_host
from vlmtap.deployments.ray_errors import REPLICA_LOST, replica_loss_cause
from vlmtap.deployments.service_settings import ServiceSettings
from vlmtap.deployments.tokenizer_options import TokenizerOptions
from vlmtap.errors import UnavailableError, UsageError, VlmtapError
from vlmtap.types.engine_info import EngineInfo, ImageView, Limits
from vlmtap.types.record import Record
from vlmtap.types.request import Request
from vlmtap.types.streaming import AnswerOptions, Delta

_SPARE_REQUESTS = 1000
"""Serve lets this many more in than the API accepts, so that refusals and health checks never queue."""

_CHECK_EVERY_S = 1


class HandleBackend:
    def __init__(self, engine: DeploymentHandle, info: EngineInfo, health: EngineHealth) -> None:
        self.info = info
        self._engine, self._health = engine, health
        self._upload_seconds = upload_seconds()
        self._running_info: EngineInfo | None = None

    async def extract(self, request: Request, limits: Limits) -> Record:
        return await self._result(self._engine.extract.remote(request, limits))

    async def generate(
        self, request: Request, limits: Limits, options: AnswerOptions
    ) -> AsyncGenerator[Delta]:
        response = self._engine.options(stream=True).generate.remote(request, limits, options)
        try:
            while delta := await self._awaited(anext(response, None)):
                yield delta
        except BaseException:
            response.cancel()
            raise

    async def prompt_token_ids(self, request: Request) -> list[int]:
        # An engine prepares only a request with taps. These have no prompt of their own.
        taps = tuple(tap for tap in self.info.default_taps if not self.info.catalog.bind([tap])[0].recipe)
        request = replace(request, taps=taps or ("final",))
        return (await self._result(self._engine.prepared_input.remote(request))).token_ids

    async def tokenize(self, request: Request, options: TokenizerOptions) -> list[int] | None:
        return await self._result(self._engine.tokenize.remote(request, options))

    async def detokenize(self, token_ids: list[int]) -> list[str]:
        return await self._result(self._engine.detokenize.remote(token_ids))

    async def image_view(self) -> ImageView:
        return await self._result(self._engine.image_view.remote())

    async def max_tokens(self) -> int:
        """An engine lowers the planned limit as it starts, if its KV cache cannot hold that many."""
        if self._running_info is None and await self.is_ready():
            with suppress(UnavailableError):
                self._running_info = await self._result(self._engine.describe.remote())
        return (self._running_info or self.info).max_tokens

    def record_upload(self, seconds: float) -> None:
        self._upload_seconds.observe(seconds, {"source": "http"})

    async def is_ready(self) -> bool:
        return await self._health.is_ready()

    async def _result(self, response: DeploymentResponse) -> Any:
        try:
            return await self._awaited(response)
        except (asyncio.CancelledError, UnavailableError):
            response.cancel()
            raise

    async def _awaited(self, result: Awaitable[Any]) -> Any:
        """Waits for a result from the engine, and turns Ray's errors into vlmtap's."""
        answer = asyncio.ensure_future(result)
        try:
            # Serve holds a call for as long as there is no replica.
            while not (await asyncio.wait([answer], timeout=_CHECK_EVERY_S))[0]:
                self._health.check_worth_waiting()
            return answer.result()
        except RayTaskError as error:
            # Ray's wrapper has the whole remote traceback as its message.
            if isinstance(error.cause, VlmtapError):
                raise error.cause from None
            raise
        except REPLICA_LOST as error:
            raise UnavailableError(f"the engine stopped: {replica_loss_cause(error)}; try again") from error
        except (BackPressureError, DeploymentUnavailableError, ReplicaUnavailableError) as error:
            self._health.check_worth_waiting()
            raise UnavailableError("the engine stopped and is being restarted; try again") from error
        finally:
            answer.cancel()


class Ingress:
    def __init__(self, engine: DeploymentHandle, info: EngineInfo, settings: ServiceSettings) -> None:
        keep_to_loopback()
        # Serve's proxy keeps the address that it was first started with, whatever the settings say.
        host = proxy_host()
        assert host is not None, "a replica runs only under Serve"
        _check_host(host, settings)
        settings = settings.model_copy(update={"host": host})
        self._api = build_api(HandleBackend(engine, info, EngineHealth(engine.app_name)), settings)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api


def bind_ingress(engine: Application, info: EngineInfo, settings: ServiceSettings) -> Application:
    if host := proxy_host():  # If Serve is up already, the refusal can come before any weights load.
        _check_host(host, settings)
    settings = _with_checked_folders(settings, info)
    ingress = serve.deployment(
        serve.ingress()(Ingress),
        name="ingress",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=request_capacity(info, settings) + _SPARE_REQUESTS,
        max_queued_requests=_SPARE_REQUESTS,
        backpressure_config={"retry_after_s": 1},
        health_check_timeout_s=120,
        graceful_shutdown_wait_loop_s=0.2,
    )
    return ingress.bind(engine, info, settings)


def _with_checked_folders(settings: ServiceSettings, info: EngineInfo) -> ServiceSettings:
    """Refuses a folder or a layer that cannot be used, before any weights load."""
    if settings.hidden_states_dir is not None:
        hidden_state_taps(info.catalog, settings.hidden_states_layers)
    checks = {
        "store_root": checked_root,
        "image_root": checked_image_root,
        "hidden_states_dir": checked_folder,
    }
    given = {name: check(folder) for name, check in checks.items() if (folder := getattr(settings, name))}
    return settings.model_copy(update=given)


def _check_host(host: str, settings: ServiceSettings) -> None:
    if not settings.is_safe_on(host):
        raise UsageError(
            f"Serve listens on {host}, which other machines can reach, and the service has no API key; "
            "set VLMTAP_API_KEY where the cluster is started (`serve run` does not pass on its shell's), "
            "or give the argument api_key or no_api_key: true, or start Serve with host 127.0.0.1"
        )
