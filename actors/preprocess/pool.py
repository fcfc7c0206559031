"""The pool of preparer processes that fetch, decode, tokenise and hash a replica's requests."""

import asyncio
import pickle
import socket
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import psutil

from vlmtap.actors.pixel_buffer import BufferAddress
from vlmtap.actors.planning.hardware import usable_cores
from vlmtap.actors.planning.plan import EnginePlan
from vlmtap.actors.preloaded import PreloadedProcess
from vlmtap.actors.preprocess import preparer
from vlmtap.actors.preprocess.documents import DocumentCache, FetchedDocument
from vlmtap.actors.preprocess.files import fetch_document
from vlmtap.actors.preprocess.packed_prompt import PackedPrompt
from vlmtap.errors import BadRequestError, UnavailableError, failing_at
from vlmtap.types.request import Image, ImageFile, Page, Request, Video

_ROW_TIMEOUT_S = 900
_MAX_ATTEMPTS = 2
"""How often a preparer must die on a row before the row fails. One death may be the OOM killer."""
_MOST_PREPARERS = 32


def preparer_count(plan: EnginePlan, engines_on_node: int) -> int:
    """Return the number of preparers for one engine.

    Beside a GPU, they get the cores that the replica and its ranks leave. A model on a CPU needs most of the
    cores itself.
    """
    if plan.settings.preparers is not None:
        return plan.settings.preparers
    cores = usable_cores() // engines_on_node
    return min(max(cores - plan.ranks - 1 if plan.gpu else cores // 8, 1), _MOST_PREPARERS)


@dataclass(eq=False)
class _Preparer:
    """The connection to one preparer process, and the number of calls that use or wait for it."""

    stream: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
    process: psutil.Process | None = None
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    users: int = 0

    async def receive(self) -> Any:
        assert self.stream is not None
        length = int.from_bytes(await self.stream[0].readexactly(preparer.LENGTH_BYTES))
        return pickle.loads(await self.stream[0].readexactly(length))

    def disconnect(self) -> None:
        if self.stream is not None:
            self.stream[1].close()
        self.stream = None

    def kill(self) -> None:
        if self.stream is not None and self.process is not None:
            with suppress(psutil.NoSuchProcess):
                self.process.kill()
        self.disconnect()


class PreparerPool:
    """Runs requests in preparer processes, one at a time in each.

    It starts a process whenever none is idle, so callers must limit how many calls run at once.
    """

    def __init__(self, plan: EnginePlan, preloaded: PreloadedProcess | None = None) -> None:
        self._plan = plan
        self._idle: list[_Preparer] = []
        self._busy: dict[Hashable, _Preparer] = {}
        self._documents = DocumentCache(shared=True)
        self._fetching = ThreadPoolExecutor(_MOST_PREPARERS, "vlmtap-documents")
        self._start_parent(preloaded)

    async def prepare(self, request: Request, address: BufferAddress | None) -> PackedPrompt:
        # The replica fetches a document, so that its pages can go to any preparers without another fetch.
        # These references keep the files open until the reply comes.
        documents = [await self._document(image) for image in request.images]
        if any(documents):
            pairs = zip(documents, request.images, strict=True)
            request = replace(
                request, images=tuple(one.page(image) if one else image for one, image in pairs)
            )
        # Prompts on the same image queue for the preparer that has cached its pixels.
        key = tuple(map(_image_key, request.images)) or object()
        if key not in self._busy:
            self._busy[key] = self._idle.pop() if self._idle else _Preparer()
        one = self._busy[key]
        one.users += 1
        try:
            async with one.turn:
                reply = await self._call_with_retry(one, (request, address))
        finally:
            one.users -= 1
            if not one.users:
                self._idle.append(self._busy.pop(key))
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        for one in (*self._idle, *self._busy.values()):
            one.kill()
        self._fetching.shutdown(wait=False, cancel_futures=True)
        self._end_parent()

    async def _document(self, image: Image) -> FetchedDocument | None:
        if not (isinstance(image, Page) and image.number is not None and isinstance(image.source, ImageFile)):
            return None
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._fetching, fetch_document, image.source, self._documents)

    async def _call_with_retry(self, one: _Preparer, message: object) -> Any:
        for _ in range(_MAX_ATTEMPTS):
            if one.stream is None or one.stream[0].at_eof():
                await self._connect(one)
            assert one.stream is not None
            try:
                one.stream[1].writelines(preparer.framed(message))
                async with asyncio.timeout(_ROW_TIMEOUT_S):
                    return await one.receive()
            except (
                TimeoutError,
                asyncio.CancelledError,
            ) as error:  # A late reply would be taken for the next request's.
                one.kill()
                if isinstance(error, asyncio.CancelledError):
                    raise
                with failing_at("read"):
                    raise BadRequestError(f"reading this row took more than {_ROW_TIMEOUT_S} s") from None
            except (EOFError, ConnectionError):
                one.disconnect()
        with failing_at("decode"):
            raise BadRequestError(
                "a preparer died each time it read this row: "
                "it crashed or was killed, as when memory runs out"
            )

    async def _connect(self, one: _Preparer) -> None:
        for _ in range(_MAX_ATTEMPTS):
            one.disconnect()
            control, (ours, theirs) = self._control, socket.socketpair()
            try:
                with theirs:
                    one.stream = await asyncio.open_unix_connection(sock=ours, limit=1 << 22)
                    socket.send_fds(self._control, [b"+"], [theirs.fileno()])
                one.process = psutil.Process(await one.receive())
                return
            except asyncio.CancelledError:
                one.disconnect()
                raise
            except (EOFError, OSError, psutil.NoSuchProcess):
                if control is self._control and control.fileno() >= 0:  # No other call has dealt with it.
                    self._end_parent()
                    self._start_parent()
        one.disconnect()
        raise UnavailableError(
            "the preparers do not start; the log says why, and --preparers 0 does without them"
        )

    def _start_parent(self, preloaded: PreloadedProcess | None = None) -> None:
        """Fork the preparers' parent from `preloaded`, or else from a process that is started for it."""
        source = preloaded or PreloadedProcess()
        self._own = None if preloaded else source
        self._control = source.fork(preparer.fork_preparers, self._plan)

    def _end_parent(self) -> None:
        self._control.close()  # The parent then kills its process group.
        if self._own:
            self._own.close()


def _image_key(image: Image) -> Hashable:
    """Return a constant-time key that is equal for equal images, and seldom for different ones."""
    if isinstance(image, Page):
        return image.file_digest or _image_key(image.source), image.number
    if isinstance(image, Video):
        return tuple(map(_image_key, image.files[:1]))
    if isinstance(image, ImageFile):
        # Each row downloads its own copy, so rows on one remote image gain nothing by queueing.
        return (
            object()
            if b"://" in image.blob["location"]
            else (image.blob["location"], image.blob.get("offset"))
        )
    return (len(image), image[-64:]) if isinstance(image, bytes) else id(image)
