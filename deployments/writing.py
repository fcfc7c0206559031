"""Streams a batch's records from the engine into one shard, so that features never leave the replica."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from vlmtap.batch import EngineCrashError, Receipt, ShardBatch
from vlmtap.errors import CaptureError, RequestError, UnavailableError
from vlmtap.record import Failure, Run
from vlmtap.request import Request
from vlmtap.store import ShardWriter


class Admitter(Protocol):
    def check_health(self) -> None: ...

    def admit(self, request: Request) -> AbstractAsyncContextManager[Run]: ...


async def write_shard(engine: Admitter, batch: ShardBatch) -> Receipt:
    """Store every request that can be stored, or raise and store none. Safe to call again."""
    engine.check_health()  # a batch that finds the engine dead is not what killed it
    requests = batch.requests
    failures: list[Failure] = []
    while requests:
        writer = ShardWriter(batch.target, [request.id for request in requests])
        if not await asyncio.to_thread(writer.exists):
            failures = await _fill(engine, writer, requests)
            break
        # An earlier attempt wrote this shard. The rows that failed then get a shard of their own.
        stored = await asyncio.to_thread(writer.stored_ids)
        requests = tuple(request for request in requests if request.id not in stored)
    return Receipt(len(batch.requests) - len(failures), tuple(failures))


async def _fill(engine: Admitter, writer: ShardWriter, requests: Sequence[Request]) -> list[Failure]:
    loop = asyncio.get_running_loop()
    thread = ThreadPoolExecutor(1, "shard")  # one thread, so that abort waits for a write in progress
    failures: list[Failure] = []

    async def store(request: Request) -> None:
        try:
            # The record's bytes count against the engine's budget until they are written.
            async with engine.admit(request) as run:
                record = await run()
                record.meta = request.meta
                await loop.run_in_executor(thread, writer.write, record, request.digest)
        except RequestError as error:
            stage = "capture" if isinstance(error, CaptureError) else "request"
            failures.append(Failure(request.id, stage, str(error)))
        except UnavailableError as error:
            raise EngineCrashError(str(error)) from error

    tasks = [asyncio.create_task(store(request)) for request in requests]
    try:
        await asyncio.gather(*tasks)
        await loop.run_in_executor(thread, writer.commit)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await loop.run_in_executor(thread, writer.abort)
        raise
    finally:
        thread.shutdown(wait=False)
    return failures
