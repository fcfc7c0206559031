"""Sends the requests of one HTTP call to the engine, within the service's limit on requests in progress."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import replace

from vlmtap.deployments.ingress import guards
from vlmtap.deployments.ingress.backend import Backend
from vlmtap.deployments.ingress.request_builder import RequestBuilder
from vlmtap.deployments.service_settings import MEGABYTE, ServiceSettings
from vlmtap.deployments.tokenizer_options import TokenizerOptions
from vlmtap.errors import BadRequestError, TooLargeError
from vlmtap.types.engine_info import Limits
from vlmtap.types.record import Record
from vlmtap.types.request import Request
from vlmtap.types.streaming import AnswerOptions, Delta

_AS_GIVEN = TokenizerOptions()


class Dispatcher:
    def __init__(self, backend: Backend, settings: ServiceSettings) -> None:
        self.backend, self._settings = backend, settings
        self.builder = RequestBuilder(backend.info, settings)
        self.admission = guards.ConcurrencyLimiter(guards.request_capacity(backend.info, settings))

    def check_call(self, model: str | None, inputs: int) -> None:
        """Refuses a call that names another model, or that has too many inputs."""
        if model not in (None, served := self.backend.info.catalog.model):
            raise BadRequestError(f"this service runs another model; set model to {served!r}")
        if inputs > (most := self._settings.max_inputs):
            raise TooLargeError(f"the request has {inputs} inputs, more than {most} (max_inputs)")

    def shared_limits(self, count: int) -> Limits:
        """The limits of each of `count` requests whose features go into one reply."""
        share = self._settings.max_reply_mb * MEGABYTE // count
        return replace(self.builder.engine_limits, max_feature_bytes=share)

    async def max_tokens(self) -> int:
        return min(self.builder.max_tokens, await self.backend.max_tokens())

    async def retokenized(self, request: Request, options: TokenizerOptions) -> Request:
        if not options.changes_template and options.most_tokens is None:
            return request
        return replace(request, prompt=await self.backend.tokenize(request, options) or request.prompt)

    async def extract(self, request: Request) -> Record:
        return await self.backend.extract(request, self.builder.engine_limits)

    async def extract_all(
        self, requests: Sequence[Request], options: TokenizerOptions = _AS_GIVEN
    ) -> list[Record]:
        limits = self.shared_limits(len(requests))

        async def extract(request: Request) -> Record:
            async with turns:
                return await self.backend.extract(await self.retokenized(request, options), limits)

        with self._turns(len(requests)) as turns:
            tasks = [asyncio.create_task(extract(request)) for request in requests]
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

    async def generate_all(
        self, requests: Sequence[Request], limits: Limits, options: AnswerOptions
    ) -> AsyncGenerator[tuple[int, Delta]]:
        """Yields each delta with its request's index, in the order of arrival."""
        arrived: asyncio.Queue[tuple[int, Delta] | asyncio.Task[None]] = asyncio.Queue()

        async def generate(index: int, request: Request) -> None:
            async with turns, aclosing(self.backend.generate(request, limits, options)) as deltas:
                async for delta in deltas:
                    arrived.put_nowait((index, delta))

        with self._turns(len(requests)) as turns:
            running = {asyncio.create_task(generate(*numbered)) for numbered in enumerate(requests)}
            for task in running:
                task.add_done_callback(arrived.put_nowait)
            try:
                while running:
                    if isinstance(next_one := await arrived.get(), tuple):
                        yield next_one
                    else:
                        running.remove(next_one)
                        next_one.result()
            finally:
                for task in running:
                    task.cancel()
                await asyncio.gather(*running, return_exceptions=True)

    @contextmanager
    def _turns(self, count: int) -> Iterator[asyncio.Semaphore]:
        """Lets as many run at once as there are free slots, up to a batch. The call already holds one."""
        with self.admission.slots(min(count, self.backend.info.batch_size) - 1) as more:
            yield asyncio.Semaphore(1 + more)
