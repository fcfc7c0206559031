import asyncio
import threading

import torch

from tests.actors.worker.step_outputs import tensors
from vlmtap.actors.engine.limits import ByteBudget
from vlmtap.actors.engine.outputs import OutputReceiver
from vlmtap.actors.protocol import CaptureFailure, RowRange, StepOutput
from vlmtap.actors.worker.outputs import OutputPacker, OutputSender


def test_large_bfloat16_values_cross_unchanged_and_strangers_are_ignored():
    rows = torch.tensor([[70000.0, -1e30]], dtype=torch.bfloat16)
    (packer := OutputPacker()).add([RowRange(1, 0, 0, 1)], False, 0, 0, rows)

    async def exchange():
        receiver = OutputReceiver("127.0.0.1")
        stranger, rank = OutputSender(), OutputSender()
        stranger.connect(receiver.address, "another secret")
        rank.connect(receiver.address, receiver.secret)
        stranger.send(StepOutput(failures=[CaptureFailure(1, "not ours")]))
        await asyncio.sleep(0.1)
        rank.send(packer.close())
        step_output = await anext(receiver.step_outputs())
        receiver.close()
        return step_output

    step_output = asyncio.run(exchange())
    assert not step_output.failures
    assert torch.equal(tensors(step_output)[0], rows)


def test_the_senders_thread_is_on_its_ranks_gpu_before_it_waits_and_reads_its_doubts(monkeypatch):
    seen, device = [], torch.device("cuda", 1)

    class Event:
        def synchronize(self):
            seen.append("waited")

    monkeypatch.setattr(
        torch.cuda, "set_device", lambda to: seen.append((threading.current_thread().name, to))
    )

    async def exchange():
        receiver, rank = OutputReceiver(), OutputSender(device)
        rank.connect(receiver.address, receiver.secret)
        rank.send(
            StepOutput(
                copied=Event(), conditional_failures=[(torch.tensor([True]), [CaptureFailure(1, "wrong")])]
            )
        )
        step_output = await anext(receiver.step_outputs())
        receiver.close()
        return step_output

    assert asyncio.run(exchange()).failures == [CaptureFailure(1, "wrong")]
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
