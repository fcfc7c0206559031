"""The HTTP API as a Serve deployment that calls the engine by handle."""

import asyncio
import time
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayActorError, RayTaskError
from ray.serve import Application
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle, DeploymentResponse

from vlmtap.deployments.ingress.api import build_api
from vlmtap.deployments.ingress.guards import request_capacity
from vlmtap.deployments.ingress.stores import checked_root
from vlmtap.deployments.metrics import upload_seconds
from vlmtap.deployments.service_settings import ServiceSettings
from vlmtap.errors import UnavailableError, VlmtapError
from vlmtap.record import Record
from vlmtap.request import Request
from vlmtap.service import EngineInfo, ImageView, Limits

_SPARE_REQUESTS = 1000
"""Serve lets this many more in than the API accepts, so that refusals and health checks never queue."""

_STATUS_LIFETIME_S = 1


class HandleBackend:
    def __init__(self, engine: DeploymentHandle, info: EngineInfo) -> None:
        self.info = info
        self._engine = engine
        self._upload_seconds = upload_seconds()
        self._ready = False
        self._ready_expires = 0.0
        self._asking = asyncio.Lock()

    async def extract(self, request: Request, limits: Limits) -> Record:
        return await self._result(self._engine.extract.remote(request, limits))

    async def detokenize(self, token_ids: list[int]) -> list[str]:
        return await self._result(self._engine.detokenize.remote(token_ids))

    async def image_view(self) -> ImageView:
        return await self._result(self._engine.image_view.remote())

    def note_upload(self, seconds: float) -> None:
        self._upload_seconds.observe(seconds, {"source": "http"})

    @staticmethod
    async def _result(response: DeploymentResponse) -> Any:
        try:
            return await response
        except asyncio.CancelledError:
            response.cancel()
            raise
        except RayTaskError as error:
            # Ray's wrapper has the whole remote traceback as its message.
            if isinstance(error.cause, VlmtapError):
                raise error.cause from None
            raise
        except (RayActorError, BackPressureError, DeploymentUnavailableError) as error:
            raise UnavailableError("the engine stopped and is being restarted; try again") from error

    async def is_ready(self) -> bool:
        """Asks Serve's controller, because a call to a busy engine would wait in its queue."""
        async with self._asking:
            if time.monotonic() >= self._ready_expires:
                status = await asyncio.to_thread(serve.status)
                deployments = status.applications[self._engine.app_name].deployments
                self._ready = bool(deployments[self._engine.deployment_name].replica_states.get("RUNNING"))
                self._ready_expires = time.monotonic() + _STATUS_LIFETIME_S
        return self._ready


class Ingress:
    def __init__(self, engine: DeploymentHandle, info: EngineInfo, settings: ServiceSettings) -> None:
        self._api = build_api(HandleBackend(engine, info), settings)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api


def bind_ingress(engine: Application, info: EngineInfo, settings: ServiceSettings) -> Application:
    if settings.store_root is not None:
        settings = settings.model_copy(update={"store_root": checked_root(settings.store_root)})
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
