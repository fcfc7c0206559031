"""The private socket by which ranks push rows to their replica, off the engine's loop."""

import asyncio
import hmac
import logging
import os
import queue
import secrets
import threading
from collections.abc import AsyncIterator
from typing import Any

import msgspec
import torch
import zmq
import zmq.asyncio

from vlmtap.actors.capture.messages import Fault, Piece
from vlmtap.actors.capture.parcel import Parcel

_HEADER = msgspec.msgpack.Decoder(tuple[list[Piece], list[Fault]])


class Sender:
    """A rank's end. Its queue is bounded by what the replica admits."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device
        self._parcels: queue.SimpleQueue[Parcel] = queue.SimpleQueue()

    def connect(self, address: str, secret: str) -> None:
        threading.Thread(target=self._run, args=(address, secret), name="vlmtap-sender", daemon=True).start()

    def __len__(self) -> int:
        return self._parcels.qsize()

    def send(self, parcel: Parcel) -> None:
        self._parcels.put(parcel)

    def _run(self, address: str, secret: str) -> None:
        try:
            if self._device is not None and self._device.type == "cuda":
                torch.cuda.set_device(self._device)  # A new thread would open a context on the first GPU.
            socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUSH)
            socket.connect(address)
            while True:
                socket.send_multipart([secret.encode(), *_frames(self._parcels.get())], copy=False)
        except BaseException:
            # A rank that cannot deliver must not look healthy.
            logging.getLogger(__name__).exception("the capture channel failed")
            os._exit(1)


def _frames(parcel: Parcel) -> list[Any]:
    parcel.settle()
    header = msgspec.msgpack.encode((parcel.pieces, parcel.faults))
    return [header, *(tensor.view(torch.uint8).numpy() for tensor in parcel.tensors)]


class Receiver:
    """The replica's end: a Unix socket, or TCP on `host` when ranks are on other nodes."""

    def __init__(self, host: str | None = None) -> None:
        self.secret = secrets.token_hex(16)
        self._socket = zmq.asyncio.Context.instance().socket(zmq.PULL)
        # An abstract socket leaves no file behind when its owner is killed.
        self._socket.bind(f"tcp://{host}:*" if host else f"ipc://@vlmtap-{secrets.token_hex(8)}")
        self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    async def parcels(self) -> AsyncIterator[Parcel]:
        while True:
            secret, *frames = await self._socket.recv_multipart(copy=False)
            if hmac.compare_digest(secret.bytes, self.secret.encode()):
                pieces, faults = _HEADER.decode(frames[0].bytes)
                tensors = [
                    torch.frombuffer(frame.buffer, dtype=getattr(torch, piece.dtype)).view(-1, piece.width)
                    for piece, frame in zip(pieces, frames[1:], strict=True)
                ]
                yield Parcel(pieces, tensors, faults)
            await asyncio.sleep(0)  # A socket that always has more must not starve the loop.

    def close(self) -> None:
        self._socket.close(linger=0)
