"""Routes the ranks' parcels to the requests that wait for them."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from vlmtap.actors.engine.assembly import Assembly
from vlmtap.actors.protocol import Parcel
from vlmtap.errors import CaptureError

# Rows are already on their way when the engine says "finished", so only a fault takes this long.
_DELIVERY_TIMEOUT_S = 120


@dataclass
class Delivery:
    assembly: Assembly
    error: CaptureError | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    async def complete(self, output_token_ids: Sequence[int]) -> None:
        while self.error is None and (missing := self.assembly.missing(output_token_ids)):
            self.changed.clear()
            try:
                await asyncio.wait_for(self.changed.wait(), _DELIVERY_TIMEOUT_S)
            except TimeoutError:
                raise CaptureError(f"the engine finished, but the rows of {missing[0]} never came") from None
        if self.error is not None:
            raise self.error


class Inbox:
    def __init__(self) -> None:
        self._deliveries: dict[int, Delivery] = {}

    def __len__(self) -> int:
        return len(self._deliveries)

    @contextmanager
    def expecting(self, assembly: Assembly) -> Iterator[Delivery]:
        self._deliveries[assembly.order.key] = delivery = Delivery(assembly)
        try:
            yield delivery
        finally:
            del self._deliveries[assembly.order.key]

    def deliver(self, parcel: Parcel) -> None:
        """Rows of a request that has been answered or aborted are dropped."""
        for fault in parcel.faults:
            if delivery := self._deliveries.get(fault.key):
                delivery.error = delivery.error or CaptureError(fault.cause)
                delivery.changed.set()
        for block, piece, values in parcel.pieces():
            if delivery := self._deliveries.get(piece.key):
                try:
                    delivery.assembly.add(block, piece, values)
                except CaptureError as error:
                    delivery.error = delivery.error or error
                delivery.changed.set()
