"""Admits a request: waits for a free preparer, then preprocesses it into a shared pixel buffer."""

import asyncio
import resource
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from vlmtap.actors.pixel_buffer import SharedPixelBuffer
from vlmtap.actors.planning.plan import EnginePlan
from vlmtap.actors.preloaded import PreloadedProcess
from vlmtap.actors.preprocess.packed_prompt import PackedPrompt, prepare_and_pack
from vlmtap.actors.preprocess.pool import PreparerPool, preparer_count
from vlmtap.actors.preprocess.prompt_processor import PromptProcessor
from vlmtap.types.request import ImageFile, Request

_THREADS = 2
_SLOTS_WHILE_FETCHING = 16
"""How many requests with remote files one preparer takes at once. It mostly waits for their downloads."""
_MAX_SLOTS_WHILE_FETCHING = 128
_CLOSE_EVERY_S = 1


@dataclass
class RequestLease:
    """Keeps one request's pixel buffer open for as long as the request needs it."""

    pixel_buffer: SharedPixelBuffer | None
    on_ranks: bool = False
    """vLLM has not finished the request by itself, so a step in progress may still read the buffer."""


class Admission:
    """Limits how many requests are preprocessed at once, and owns their pixel buffers."""

    def __init__(
        self, plan: EnginePlan, engines_on_node: int, preloaded: PreloadedProcess | None = None
    ) -> None:
        count = preparer_count(plan, engines_on_node)
        self.prompt_processor = PromptProcessor(plan, for_engine=not count)
        self._pool = PreparerPool(plan, preloaded) if count else None
        local = count or _THREADS
        slots = {
            False: local,
            True: max(local, min(local * _SLOTS_WHILE_FETCHING, _MAX_SLOTS_WHILE_FETCHING)),
        }
        self._threads = ThreadPoolExecutor(2 * sum(slots.values()), "vlmtap-prepare")
        # Urgent requests have their own semaphores, so that they never wait behind a job's rows.
        self._slots = {
            (urgent, remote): asyncio.Semaphore(slots[remote])
            for urgent in (False, True)
            for remote in (False, True)
        }
        self._wait_for_ranks: Callable[[], Awaitable[object]] | None = None
        self._orphaned: list[SharedPixelBuffer] = []
        self._closing: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        """The number of buffers of aborted requests that are still open."""
        return len(self._orphaned)

    def use_pixel_buffers(self, wait_for_ranks: Callable[[], Awaitable[object]]) -> None:
        """Pass pixels through shared memory from here on.

        `wait_for_ranks` must return only after every step that was in progress has ended.
        """
        self._wait_for_ranks = wait_for_ranks
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        # Each request in flight holds a file.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

    def preparer_slot(self, request: Request, urgent: bool) -> asyncio.Semaphore:
        """Return the semaphore that a request must hold while it is preprocessed."""
        remote = any(
            isinstance(image, ImageFile) and b"://" in image.blob["location"] for image in request.files
        )
        return self._slots[urgent, remote]

    @contextmanager
    def leasing(self, request: Request) -> Iterator[RequestLease]:
        """Open a pixel buffer for the request, and close it as soon as no rank can still read it."""
        lease = RequestLease(SharedPixelBuffer() if request.images and self._wait_for_ranks else None)
        try:
            yield lease
        finally:
            if lease.pixel_buffer and lease.on_ranks:
                self._orphaned.append(lease.pixel_buffer)
                if self._closing is None or self._closing.done():
                    self._closing = asyncio.create_task(self._close_orphaned())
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
        if self._closing is not None:
            self._closing.cancel()
        while self._orphaned:
            self._orphaned.pop().close()

    async def _close_orphaned(self) -> None:
        """Close the buffers of aborted requests.

        Waiting pauses the ranks for a step, so many share one wait.
        """
        while self._orphaned and self._wait_for_ranks:
            await asyncio.sleep(_CLOSE_EVERY_S)
            count = len(self._orphaned)
            with suppress(Exception):  # Ranks that have died read nothing, and the health check reports them.
                await self._wait_for_ranks()
            for _ in range(count):
                self._orphaned.pop(0).close()
