"""Admits a request: waits for a free preparer, then preprocesses it into a shared pixel buffer."""

import asyncio
import resource
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from vlmtap.actors.pixel_buffer import SharedPixelBuffer
from vlmtap.actors.planning.plan import EnginePlan
from vlmtap.actors.preprocess.packed_prompt import PackedPrompt, prepare_and_pack
from vlmtap.actors.preprocess.pool import PreparerPool, preparer_count
from vlmtap.actors.preprocess.prompt_processor import PromptProcessor
from vlmtap.types.request import ImageFile, Request

_THREADS = 2
_TURNS_WHILE_FETCHING = 16
"""How many requests with remote files one preparer takes at once. It mostly waits for their downloads."""
_MOST_TURNS_WHILE_FETCHING = 128
_SWEEP_EVERY_S = 1


@dataclass
class RequestLease:
    """Keeps one request's pixel buffer open for as long as the request needs it."""

    pixel_buffer: SharedPixelBuffer | None
    on_ranks: bool = False
    """vLLM has not finished the request by itself, so a step in progress may still read the buffer."""


class Admission:
    """Limits how many requests are preprocessed at once, and owns their pixel buffers."""

    def __init__(self, plan: EnginePlan, engines_on_node: int) -> None:
        count = preparer_count(plan, engines_on_node)
        self.prompt_processor = PromptProcessor(plan, for_engine=not count)
        self._pool = PreparerPool(plan) if count else None
        local = count or _THREADS
        turns = {
            False: local,
            True: max(local, min(local * _TURNS_WHILE_FETCHING, _MOST_TURNS_WHILE_FETCHING)),
        }
        self._threads = ThreadPoolExecutor(2 * sum(turns.values()), "vlmtap-prepare")
        # Urgent requests have their own semaphores, so that they never wait behind a job's rows.
        self._turns = {
            (urgent, remote): asyncio.Semaphore(turns[remote])
            for urgent in (False, True)
            for remote in (False, True)
        }
        self._wait_for_ranks: Callable[[], Awaitable[object]] | None = None
        self._left: list[SharedPixelBuffer] = []
        self._sweeping: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        """The number of buffers of aborted requests that are still open."""
        return len(self._left)

    def use_pixel_buffers(self, wait_for_ranks: Callable[[], Awaitable[object]]) -> None:
        """Pass pixels through shared memory from here on.

        `wait_for_ranks` must return only after every step that was in progress has ended.
        """
        self._wait_for_ranks = wait_for_ranks
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # Each request in flight holds a file.

    def turn(self, request: Request, urgent: bool) -> asyncio.Semaphore:
        """Return the semaphore that a request must hold while it is preprocessed."""
        remote = any(
            isinstance(image, ImageFile) and b"://" in image.blob["location"] for image in request.files
        )
        return self._turns[urgent, remote]

    @contextmanager
    def leasing(self, request: Request) -> Iterator[RequestLease]:
        """Open a pixel buffer for the request, and close it as soon as no rank can still read it."""
        lease = RequestLease(SharedPixelBuffer() if request.images and self._wait_for_ranks else None)
        try:
            yield lease
        finally:
            if lease.pixel_buffer and lease.on_ranks:
                self._left.append(lease.pixel_buffer)
                if self._sweeping is None or self._sweeping.done():
                    self._sweeping = asyncio.create_task(self._sweep())
            elif lease.pixel_buffer:
                lease.pixel_buffer.close()

    async def prepare(self, request: Request, lease: RequestLease) -> PackedPrompt:
        """Fetch, decode and tokenise the request, in a preparer process or else in a thread."""
        address = lease.pixel_buffer.address if lease.pixel_buffer else None
        if self._pool is None:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(
                self._threads, prepare_and_pack, self.prompt_processor, request, address
            )
        return await self._pool.prepare(request, address)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._pool is not None:
            self._pool.close()
        if self._sweeping is not None:
            self._sweeping.cancel()
        while self._left:
            self._left.pop().close()

    async def _sweep(self) -> None:
        """Close the buffers of aborted requests.

        Waiting pauses the ranks for a step, so many share one wait.
        """
        while self._left and self._wait_for_ranks:
            await asyncio.sleep(_SWEEP_EVERY_S)
            count = len(self._left)
            with suppress(Exception):  # Ranks that have died read nothing, and the health check reports them.
                await self._wait_for_ranks()
            for _ in range(count):
                self._left.pop(0).close()
