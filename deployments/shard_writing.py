"""Streams a batch's records from the engine into shards, so that features never leave the replica."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from vlmtap.corpus.schema import unicode_text
from vlmtap.deployments.batch import SHARD_BYTES, SHARD_SECONDS, BatchResult, EngineCrashError, ShardBatch
from vlmtap.errors import RequestError, UnavailableError
from vlmtap.store import ShardTarget, ShardWriter
from vlmtap.store.format.row_digest import RowDigest
from vlmtap.types.record import Failure, Record, RunRequest
from vlmtap.types.request import Request


class AdmittingEngine(Protocol):
    def check_health(self) -> None: ...

    def admit(self, request: Request) -> AbstractAsyncContextManager[RunRequest]: ...


async def write_shard(engine: AdmittingEngine, batch: ShardBatch) -> BatchResult:
    """Store every request that can be stored, or raise. Called again, it goes on after what it stored."""
    engine.check_health()  # a batch that finds the engine dead is not what killed it
    requests = await asyncio.to_thread(unstored, batch.target, batch.requests)
    failures = await _store_all(engine, _BatchWriter(batch, requests), requests) if requests else []
    return BatchResult(len(batch.requests) - len(failures), tuple(failures))


def unstored(target: ShardTarget, requests: tuple[Request, ...]) -> tuple[Request, ...]:
    """Returns the requests of a batch that no shard holds yet.

    A shard is named after the ids that were left when it began, so each stored shard gives the next one's
    name.
    """
    while requests and (stored := ShardWriter(target, [request.id for request in requests]).stored_ids()):
        requests = tuple(request for request in requests if request.id not in stored)
    return requests


class _BatchWriter:
    """Writes one batch's shards, one after another. Its methods block."""

    def __init__(self, batch: ShardBatch, requests: Sequence[Request]) -> None:
        self._batch = batch
        self._left = dict.fromkeys(request.id for request in requests)
        self._writer: ShardWriter | None = None
        self._began = 0.0

    def write(self, record: Record, digest: str | None) -> None:
        if self._writer is None:
            self._writer, self._began = ShardWriter(self._batch.target, list(self._left)), time.monotonic()
        self._writer.write(record, digest and str(RowDigest.parse(digest).with_hashes(record.hashes)))
        del self._left[record.id]
        full = self._writer.size >= SHARD_BYTES or time.monotonic() - self._began >= SHARD_SECONDS
        if full and self._batch.divisible and self._left:
            writer, self._writer = self._writer, None
            if not writer.commit():  # Its rows may be others than ours, so the next name would be wrong.
                raise UnavailableError(f"another attempt stored {writer.name} first")

    def commit(self) -> None:
        if self._writer is not None:
            self._writer.commit()

    def abort(self) -> None:
        if self._writer is not None:
            self._writer.abort()


async def _store_all(
    engine: AdmittingEngine, shards: _BatchWriter, requests: Sequence[Request]
) -> list[Failure]:
    loop = asyncio.get_running_loop()
    thread = ThreadPoolExecutor(1, "shard")  # one thread, so that abort waits for a write in progress
    failures: list[Failure] = []

    async def store(request: Request) -> None:
        writing = False
        try:
            # The record's bytes count against the engine's budget until they are written.
            async with engine.admit(request) as run:
                record, writing = await run(), True
                record.meta = request.meta
                await loop.run_in_executor(thread, shards.write, record, request.digest)
        except RequestError as error:
            failures.append(Failure(request.id, error.stage, unicode_text(str(error))))
        except UnavailableError as error:
            if writing:
                raise
            raise EngineCrashError(str(error)) from error

    tasks = [asyncio.create_task(store(request)) for request in requests]
    try:
        await asyncio.gather(*tasks)
        await loop.run_in_executor(thread, shards.commit)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await loop.run_in_executor(thread, shards.abort)
        raise
    finally:
        thread.shutdown(wait=False)
    return failures
