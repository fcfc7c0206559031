import asyncio
import threading

import torch

from tests.capture.parcels import tensors
from vlmtap.actors.engine.budget import ByteBudget
from vlmtap.actors.engine.receiver import Receiver
from vlmtap.actors.protocol import Fault, Parcel, Piece
from vlmtap.actors.rank.packer import Packer
from vlmtap.actors.rank.sender import Sender


def test_large_bfloat16_values_cross_unchanged_and_strangers_are_ignored():
    rows = torch.tensor([[70000.0, -1e30]], dtype=torch.bfloat16)
    (packer := Packer()).add([Piece(1, 0, 0, 1)], False, 0, 0, rows)

    async def exchange():
        receiver = Receiver("127.0.0.1")
        stranger, rank = Sender(), Sender()
        stranger.connect(receiver.address, "another secret")
        rank.connect(receiver.address, receiver.secret)
        stranger.send(Parcel(faults=[Fault(1, "not ours")]))
        await asyncio.sleep(0.1)
        rank.send(packer.close())
        parcel = await anext(receiver.parcels())
        receiver.close()
        return parcel

    parcel = asyncio.run(exchange())
    assert not parcel.faults
    assert torch.equal(tensors(parcel)[0], rows)


def test_the_senders_thread_is_on_its_ranks_gpu_before_it_waits_and_reads_its_doubts(monkeypatch):
    seen, device = [], torch.device("cuda", 1)

    class Event:
        def synchronize(self):
            seen.append("waited")

    monkeypatch.setattr(
        torch.cuda, "set_device", lambda to: seen.append((threading.current_thread().name, to))
    )

    async def exchange():
        receiver, rank = Receiver(), Sender(device)
        rank.connect(receiver.address, receiver.secret)
        rank.send(Parcel(copied=Event(), doubts=[(torch.tensor([True]), [Fault(1, "wrong")])]))
        parcel = await anext(receiver.parcels())
        receiver.close()
        return parcel

    assert asyncio.run(exchange()).faults == [Fault(1, "wrong")]
    assert seen == [("vlmtap-sender", device), "waited"]


def test_the_budget_bounds_bytes_and_lets_a_giant_run_alone():
    budget, seen = ByteBudget(10), []

    async def hold(size):
        async with budget.hold(size):
            seen.append(budget.held)
            await asyncio.sleep(0)

    async def together():
        await asyncio.gather(*map(hold, [4, 6, 25, 3]))

    asyncio.run(together())
    assert seen == [4, 10, 25, 3]
    assert budget.held == 0
