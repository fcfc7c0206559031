"""A reply of server-sent events, in the form that OpenAI's clients read."""

import logging
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from vlmtap.deployments.ingress import guards
from vlmtap.errors import VlmtapError

EVENTS = "text/event-stream"

_HEADERS = [
    (b"content-type", EVENTS.encode()),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would otherwise hold the events back.
]

logger = logging.getLogger(__name__)


class EventStream(Response):
    """Sends its status with the first event, so that a request which the engine refuses gets an error status.

    A later failure becomes an event with the usual error body, in place of `[DONE]`.
    """

    def __init__(self, events: AsyncGenerator[bytes]) -> None:
        super().__init__()
        self._events, self._started = events, False
        self.held = ExitStack()
        """Closed once the stream has ended, such as the request's slot."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http, last = Request(scope, receive), b"[DONE]"
        try:
            with self.held:
                await guards.while_connected(http, self._send_events(send))
        except Exception as error:
            if not self._started:
                raise
            if not isinstance(error, VlmtapError | ClientDisconnect):
                logger.exception("A stream failed")
            last = bytes((await guards.error_response(http, error)).body)
        await send({"type": "http.response.body", "body": b"data: %b\n\n" % last})

    async def _send_events(self, send: Send) -> None:
        async with aclosing(self._events) as events:
            async for event in events:
                if not self._started:
                    await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
                    self._started = True
                await send({"type": "http.response.body", "body": b"data: %b\n\n" % event, "more_body": True})
