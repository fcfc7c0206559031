"""Receives the ranks' step outputs and routes their rows to the requests that wait for them."""

import asyncio
import hmac
import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import zmq
import zmq.asyncio

from vlmtap.actors.engine.record_builder import RecordBuilder
from vlmtap.actors.protocol import StepOutput
from vlmtap.errors import CaptureError

# Rows are already on their way when the engine says "finished", so only a fault takes this long.
_DELIVERY_TIMEOUT_S = 120


class OutputReceiver:
    """Listens for step outputs on a Unix socket, or over TCP on `host` when ranks are on other nodes."""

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


@dataclass
class PendingRecord:
    """A running request whose rows are still arriving."""

    builder: RecordBuilder
    error: CaptureError | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    async def complete(self, output_token_ids: Sequence[int]) -> None:
        """Wait until every row has arrived.

        Raise CaptureError if a rank reports a failure or stays silent.
        """
        while self.error is None and (missing := self.builder.missing(output_token_ids)):
            self.changed.clear()
            try:
                await asyncio.wait_for(self.changed.wait(), _DELIVERY_TIMEOUT_S)
            except TimeoutError:
                raise CaptureError(f"the engine finished, but the rows of {missing[0]} never came") from None
        if self.error is not None:
            raise self.error


class OutputRouter:
    """Maps request keys to their pending records."""

    def __init__(self) -> None:
        self._pending_records: dict[int, PendingRecord] = {}

    def __len__(self) -> int:
        return len(self._pending_records)

    @contextmanager
    def expecting(self, builder: RecordBuilder) -> Iterator[PendingRecord]:
        self._pending_records[builder.capture_plan.key] = pending = PendingRecord(builder)
        try:
            yield pending
        finally:
            del self._pending_records[builder.capture_plan.key]

    def deliver(self, step_output: StepOutput) -> None:
        """Pass each row range to its request's builder. Rows of a finished or aborted request are dropped."""
        for failure in step_output.failures:
            if pending := self._pending_records.get(failure.key):
                pending.error = pending.error or CaptureError(failure.cause)
                pending.changed.set()
        for tensor_info, row_range, values in step_output.row_ranges():
            if pending := self._pending_records.get(row_range.key):
                try:
                    pending.builder.add(tensor_info, row_range, values)
                except CaptureError as error:
                    pending.error = pending.error or error
                pending.changed.set()
