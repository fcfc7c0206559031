"""Copies one step's captured rows from the device, and sends them to the replica."""

import logging
import os
import queue
import threading
from dataclasses import dataclass, field

import torch
import zmq

from vlmtap.actors.protocol import CaptureFailure, RowRange, StepOutput, TensorInfo
from vlmtap.actors.worker import device


@dataclass
class _Stack:
    """Tensors of several points for the same row ranges, which are described by one `TensorInfo`."""

    row_ranges: list[RowRange]
    pooled: bool
    shard: int
    members: list[int] = field(default_factory=list)
    tensors: list[torch.Tensor] = field(default_factory=list)


class OutputPacker:
    """Builds one `StepOutput`.

    Rows leave the device when the step ends, or once `SLICE_BYTES` are waiting.
    """

    def __init__(self) -> None:
        self._step_output = StepOutput()
        self._open: dict[tuple[object, ...], _Stack] = {}
        self._conditional_failures: list[tuple[torch.Tensor, list[CaptureFailure]]] = []
        self._bytes = 0

    def add(
        self, row_ranges: list[RowRange], pooled: bool, member: int, shard: int, rows: torch.Tensor
    ) -> None:
        """Add one point's `[rows, width]`. Points that pass the same `row_ranges` object are stacked."""
        if (stack_key := (id(row_ranges), shard, rows.shape, rows.dtype)) not in self._open:
            self._open[stack_key] = _Stack(row_ranges, pooled, shard)
        self._open[stack_key].members.append(member)
        self._open[stack_key].tensors.append(rows)
        self._bytes += rows.nbytes
        if self._bytes >= device.SLICE_BYTES:
            self._download()

    def fail(self, failures: list[CaptureFailure]) -> None:
        self._step_output.failures += failures

    def fail_if(self, condition: torch.Tensor, failures: list[CaptureFailure]) -> None:
        """Add failures that apply if a boolean on the device is true, without waiting for its value."""
        self._conditional_failures.append((condition, failures))

    def close(self) -> StepOutput:
        if self._open or self._conditional_failures:
            self._download()
        return self._step_output

    def _download(self) -> None:
        step_output, start = self._step_output, 0
        tensors = [tensor for stack in self._open.values() for tensor in stack.tensors]
        # The transfers share a stream, so waiting for the last one's event waits for all.
        data, step_output.copied = device.download(
            tensors + [condition for condition, _ in self._conditional_failures]
        )
        for stack in self._open.values():
            rows = stack.tensors[0]
            layout = (
                stack.shard,
                rows.shape[1],
                str(rows.dtype).removeprefix("torch."),
                len(step_output.data),
            )
            stop = start + rows.nbytes * len(stack.tensors)
            step_output.tensor_infos.append(
                TensorInfo(stack.row_ranges, stack.pooled, stack.members, *layout, start, stop)
            )
            start = stop
        step_output.conditional_failures += [
            (data[at : at + 1], failures)
            for at, (_, failures) in enumerate(self._conditional_failures, start)
        ]
        step_output.data.append(data)
        self._open, self._conditional_failures, self._bytes = {}, [], 0


class OutputSender:
    """Sends step outputs from a background thread. The replica's admission bounds the size of its queue."""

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
