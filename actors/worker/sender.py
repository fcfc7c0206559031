"""Pushes a rank's rows to its replica, off the engine's loop."""

import logging
import os
import queue
import threading

import torch
import zmq

from vlmtap.actors.protocol import StepOutput


class OutputSender:
    """Its queue is bounded by what the replica admits."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device
        self._step_outputs: queue.SimpleQueue[StepOutput] = queue.SimpleQueue()

    def connect(self, address: str, secret: str) -> None:
        threading.Thread(target=self._run, args=(address, secret), name="vlmtap-sender", daemon=True).start()

    def __len__(self) -> int:
        return self._step_outputs.qsize()

    def send(self, step_output: StepOutput) -> None:
        self._step_outputs.put(step_output)

    def _run(self, address: str, secret: str) -> None:
        try:
            if self._device is not None and self._device.type == "cuda":
                torch.cuda.set_device(self._device)  # A new thread would open a context on the first GPU.
            socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUSH)
            socket.connect(address)
            while True:
                socket.send_multipart([secret.encode(), *self._step_outputs.get().frames()], copy=False)
        except BaseException:
            # A rank that cannot deliver must not look healthy.
            logging.getLogger(__name__).exception("the capture channel failed")
            os._exit(1)
