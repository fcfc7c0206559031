"""The limits that apply before a request's body is parsed, and the format of error replies."""

import asyncio
import json
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from vlmtap.deployments.service_settings import MEGABYTE, ServiceSettings
from vlmtap.errors import TooLargeError, UnavailableError, UsageError, VlmtapError
from vlmtap.types import wire
from vlmtap.types.engine_info import EngineInfo

UPLOAD_SECONDS = 120

_CLIENT_CLOSED_REQUEST = 499

_Result = TypeVar("_Result")


def request_capacity(info: EngineInfo, settings: ServiceSettings) -> int:
    return settings.max_requests or 2 * info.batch_size * info.replicas


class ConcurrencyLimiter:
    """Limits the requests in progress, so that no queue can grow without bound."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._in_progress = 0

    @contextmanager
    def slots(self, wanted: int) -> Iterator[int]:
        """Hold as many of `wanted` as are free, which may be none."""
        taken = min(wanted, self.capacity - self._in_progress)
        self._in_progress += taken
        try:
            yield taken
        finally:
            self._in_progress -= taken

    @contextmanager
    def slot(self) -> Iterator[None]:
        with self.slots(1) as taken:
            if not taken:
                raise HTTPException(429, f"the service is full (max_requests is {self.capacity}); try again")
            yield


async def read_body(http: Request, max_body_mb: int) -> bytes:
    limit = max_body_mb * MEGABYTE
    too_large = TooLargeError(f"the body is larger than {max_body_mb} MB (max_body_mb); send smaller images")
    if int(http.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        # An upload holds a slot, so one that stalls must end.
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for chunk in http.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise HTTPException(408, f"the body did not arrive within {UPLOAD_SECONDS} s") from None
    return bytes(body)


async def while_connected(http: Request, work: Coroutine[Any, Any, _Result]) -> _Result:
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
        await asyncio.wait([working])  # The request keeps its place until its threads have ended.


async def error_response(_: Request, error: Exception) -> Response:
    """`{"error": {"type", "message"}}`, where the type names a class in `vlmtap.errors`."""
    if isinstance(error, ClientDisconnect):
        return Response(status_code=_CLIENT_CLOSED_REQUEST)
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
