"""The HTTP routes, over any backend."""

import asyncio
from collections.abc import Coroutine
from typing import Any, Protocol

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from vlmtap import wire
from vlmtap.deployments.ingress import guards, parsing
from vlmtap.deployments.service_settings import MEGABYTE, ServiceSettings
from vlmtap.errors import UnavailableError, VlmtapError
from vlmtap.record import Record
from vlmtap.request import Request
from vlmtap.service import EngineInfo, Limits

_CLIENT_CLOSED_REQUEST = 499


class Backend(Protocol):
    info: EngineInfo

    async def extract(self, request: Request, limits: Limits) -> Record: ...

    async def is_ready(self) -> bool: ...


def build_api(backend: Backend, settings: ServiceSettings) -> FastAPI:
    info = backend.info
    limits = Limits(parsing.token_limit(info, settings), settings.max_reply_mb * MEGABYTE)
    admission = guards.Admission(guards.request_capacity(info, settings))
    handlers: dict[Any, Any] = dict.fromkeys((VlmtapError, HTTPException, Exception), guards.error_response)
    api = FastAPI(title="vlmtap", openapi_url=None, exception_handlers=handlers)

    @api.post("/v1/features")
    async def features(http: HttpRequest) -> Response:
        guards.check_key(http, settings.api_key)
        with admission.slot():
            try:
                request = await _read_request(http, info, settings)
                record = await _while_connected(http, backend.extract(request, limits))
            except ClientDisconnect:
                return Response(status_code=_CLIENT_CLOSED_REQUEST)
            binary = "safetensors" in http.headers.get("accept", "").lower()
            body = await asyncio.to_thread(
                wire.record_to_safetensors if binary else wire.record_to_json, record
            )
            return Response(body, media_type=wire.SAFETENSORS if binary else wire.JSON)

    @api.get("/v1/taps")
    async def taps(http: HttpRequest) -> dict[str, Any]:
        guards.check_key(http, settings.api_key)
        return _describe(info, settings)

    @api.get("/healthz")
    async def health() -> dict[str, str]:
        if not await backend.is_ready():
            raise UnavailableError("no engine is running yet; try again")
        return {"status": "ok"}

    return api


async def _read_request(http: HttpRequest, info: EngineInfo, settings: ServiceSettings) -> Request:
    body = await guards.read_body(http, settings.max_body_mb)
    if http.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        fields, uploads = await parsing.parse_form(http.headers, body)
    else:
        fields, uploads = await asyncio.to_thread(parsing.parse_json, body), []
    return await asyncio.to_thread(parsing.build_request, fields, uploads, info, settings)


async def _while_connected(http: HttpRequest, work: Coroutine[Any, Any, Record]) -> Record:
    """Cancel `work` if the client hangs up. After the body, that is the only message left to receive."""
    working, hung_up = asyncio.create_task(work), asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait((working, hung_up), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        hung_up.cancel()


def _describe(info: EngineInfo, settings: ServiceSettings) -> dict[str, Any]:
    catalog = info.catalog
    return {
        "model": catalog.model,
        "revision": catalog.revision,
        "dtype": catalog.dtype,
        "default_taps": info.default_taps,
        "can_generate": info.can_generate,
        "limits": settings.model_dump(include={"max_body_mb", "max_images", "max_taps", "max_reply_mb"})
        | {
            "max_tokens": parsing.token_limit(info, settings),
            "max_requests": guards.request_capacity(info, settings),
        },
        "points": {
            point.name: {"width": point.width, "per_token": point.per_token}
            for point in catalog.points.values()
            if point.listed
        },
    }
