"""What a request must pass before its body is parsed, and how a refusal is worded."""

import hmac
import json
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from vlmtap import wire
from vlmtap.deployments.service_settings import MEGABYTE, ServiceSettings
from vlmtap.errors import TooLargeError, UnavailableError, UsageError, VlmtapError
from vlmtap.service import EngineInfo


def request_capacity(info: EngineInfo, settings: ServiceSettings) -> int:
    return settings.max_requests or 2 * info.batch_size * info.replicas


class Admission:
    """Refuses what would otherwise wait in a queue without end."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._in_progress = 0

    @contextmanager
    def slot(self) -> Iterator[None]:
        if self._in_progress >= self._capacity:
            raise HTTPException(429, f"the service is full (max_requests is {self._capacity}); try again")
        self._in_progress += 1
        try:
            yield
        finally:
            self._in_progress -= 1


def check_key(http: Request, api_key: str | None) -> None:
    if api_key is None:
        return
    scheme, _, token = http.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(token.encode("latin-1"), api_key.encode()):
        raise HTTPException(
            401,
            "the API key is missing or wrong; send it as `Authorization: Bearer KEY`",
            {"WWW-Authenticate": "Bearer"},
        )


async def read_body(http: Request, max_body_mb: int) -> bytes:
    limit = max_body_mb * MEGABYTE
    too_large = TooLargeError(f"the body is larger than {max_body_mb} MB (max_body_mb); send smaller images")
    if int(http.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for chunk in http.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return bytes(body)


async def error_response(_: Request, error: Exception) -> Response:
    """`{"error": {"type", "message"}}`, where the type names a class in `vlmtap.errors`."""
    kind: type[VlmtapError]
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):
        kind = UnavailableError if error.status_code == 429 else UsageError
        status, message = error.status_code, error.detail
        headers.update(error.headers or {})
    elif isinstance(error, VlmtapError):
        kind = next(kind for kind in wire.ERROR_STATUS if isinstance(error, kind))
        status, message = wire.ERROR_STATUS[kind], str(error)
    else:
        kind, status, message = VlmtapError, 500, "the service failed unexpectedly; its log has the cause"
    if kind is UnavailableError:
        headers["Retry-After"] = "1"
    body = json.dumps({"error": {"type": kind.__name__, "message": message}})
    return Response(body, status, headers, wire.JSON)
