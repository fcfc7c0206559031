"""The private socket on which a replica hears its ranks."""

import asyncio
import hmac
import secrets
from collections.abc import AsyncIterator

import zmq
import zmq.asyncio

from vlmtap.actors.protocol import StepOutput


class OutputReceiver:
    """A Unix socket, or TCP on `host` when ranks are on other nodes."""

    def __init__(self, host: str | None = None) -> None:
        self.secret = secrets.token_hex(16)
        self._socket = zmq.asyncio.Context.instance().socket(zmq.PULL)
        # An abstract socket leaves no file behind when its owner is killed.
        self._socket.bind(f"tcp://{host}:*" if host else f"ipc://@vlmtap-{secrets.token_hex(8)}")
        self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    async def step_outputs(self) -> AsyncIterator[StepOutput]:
        while True:
            secret, *frames = await self._socket.recv_multipart(copy=False)
            if hmac.compare_digest(secret.bytes, self.secret.encode()):
                yield StepOutput.from_frames(*(frame.buffer for frame in frames))
            await asyncio.sleep(0)  # A socket that always has more must not starve the loop.

    def close(self) -> None:
        self._socket.close(linger=0)
