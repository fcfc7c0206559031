"""A vLLM engine that answers requests with their features."""

import asyncio
import itertools
import os
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Any

from vlmtap.actors.budget import ByteBudget
from vlmtap.actors.capture.assembly import Assembly
from vlmtap.actors.capture.channel import Receiver
from vlmtap.actors.capture.inbox import Inbox
from vlmtap.actors.capture.layout import Layout
from vlmtap.actors.capture.messages import space_of
from vlmtap.actors.engine.launch import launch
from vlmtap.actors.families import Family
from vlmtap.actors.plan import EnginePlan
from vlmtap.actors.prompts import Prompter
from vlmtap.catalog import BoundTap
from vlmtap.errors import BadRequestError, CaptureError, TooLargeError, UnavailableError
from vlmtap.record import Record, Run
from vlmtap.request import Request
from vlmtap.service import Limits

_BUDGET_BYTES = 1 << 30
_PREPARED_AT_ONCE = min(len(os.sched_getaffinity(0)), 8)
_NO_LIMITS = Limits()


class Engine:
    def __init__(
        self, plan: EnginePlan, family: Family, prompter: Prompter, llm: Any, receiver: Receiver
    ) -> None:
        self.info = plan.info
        self._family, self._prompter, self._llm, self._receiver = family, prompter, llm, receiver
        self._suppressed_tokens = plan.source.suppress_tokens
        self._keys = itertools.count()
        # Urgent requests have queues of their own, so that they never wait behind a job's rows.
        self._budgets = {urgent: ByteBudget(_BUDGET_BYTES) for urgent in (False, True)}
        self._preparing = {urgent: asyncio.Semaphore(_PREPARED_AT_ONCE) for urgent in (False, True)}
        self._inbox = Inbox()
        self._counts: Counter[str] = Counter()
        self._receiving = asyncio.create_task(self._receive())

    @classmethod
    async def start(cls, plan: EnginePlan, host: str | None = None, engines_on_node: int = 1) -> "Engine":
        """`host` is this node's address, for an engine whose ranks span nodes."""
        receiver = Receiver(host)

        def load() -> tuple[Family, Prompter, Any]:
            plan.source.materialise()
            family = plan.load_family()
            return family, plan.load_prompter(family), launch(plan, family, host is not None, engines_on_node)

        try:
            family, prompter, llm = await asyncio.to_thread(load)
            await llm.collective_rpc("connect_capture", args=(receiver.address, receiver.secret))
        except BaseException:
            receiver.close()
            raise
        return cls(plan, family, prompter, llm, receiver)

    async def extract(self, request: Request, limits: Limits = _NO_LIMITS) -> Record:
        async with self.admit(request, limits) as run:
            return await run()

    @asynccontextmanager
    async def admit(
        self, request: Request, limits: Limits = _NO_LIMITS, *, urgent: bool = False
    ) -> AsyncIterator[Run]:
        """Wait for room for the request's pixels and features, and hold it until the block ends."""
        async with AsyncExitStack() as held:
            # The slot is kept while waiting for room, so that prepared pixels cannot pile up.
            async with self._preparing[urgent]:
                with self._naming_errors():
                    engine_input, assembly, size = await self._prepare(request, limits)
                await held.enter_async_context(self._budgets[urgent].hold(size))
            yield partial(self._run, request, engine_input, assembly, 0 if urgent else 1)

    def check_health(self) -> None:
        if self._llm.errored:
            raise UnavailableError("the engine died; its log has the cause")
        if self._receiving.done():
            raise UnavailableError("the engine's capture channel failed") from self._receiving.exception()

    async def stats(self) -> dict[str, Any]:
        """Counters of this process and of each rank. Asking the ranks pauses the engine for a step."""
        ranks = await self._llm.collective_rpc("capture_stats")
        held = len(self._inbox) + sum(budget.held for budget in self._budgets.values())
        return {**self._counts, "held": held, "ranks": ranks}

    def shutdown(self) -> None:
        self._receiving.cancel()
        self._receiver.close()
        self._llm.shutdown()

    async def _receive(self) -> None:
        async for parcel in self._receiver.parcels():
            self._inbox.deliver(parcel)

    async def _prepare(self, request: Request, limits: Limits) -> tuple[Any, Assembly, int]:
        from vlmtap.actors.engine import inputs

        taps = self.info.catalog.bind(request.taps)
        prompt = await asyncio.to_thread(self._prompter.prepare, request)
        engine_input, layout = None, prompt.layout
        if request.images and not prompt.images:
            engine_input, layout = await inputs.render_with_vllm(self._llm.renderer, request, layout)
        self._check(request, taps, layout, limits)
        key = next(self._keys)
        assembly = Assembly(key, request, taps, layout)
        if limits.max_feature_bytes is not None and assembly.feature_bytes > limits.max_feature_bytes:
            raise TooLargeError(
                f"these taps make {assembly.feature_bytes} bytes, past the limit of "
                f"{limits.max_feature_bytes} on a reply's size; tap fewer rows or layers, or pool them"
            )
        if engine_input is None:
            engine_input = await asyncio.to_thread(
                inputs.engine_input, prompt, self._family, key, assembly.needs_tower
            )
        pixel_bytes = sum(image.nbytes for image in prompt.images)
        return engine_input, assembly, assembly.feature_bytes + pixel_bytes

    def _check(self, request: Request, taps: tuple[BoundTap, ...], layout: Layout, limits: Limits) -> None:
        if request.sampling.max_new_tokens and not self.info.can_generate:
            raise BadRequestError(
                "this engine runs only the blocks that its taps need, so it cannot generate; "
                "start it with --tap final too"
            )
        most = min(self.info.max_tokens, limits.max_tokens or self.info.max_tokens)
        prompt_tokens, new_tokens = len(layout.token_ids), max(request.sampling.max_new_tokens, 1)
        if prompt_tokens + new_tokens > most:
            raise TooLargeError(
                f"{prompt_tokens} prompt tokens and {new_tokens} new ones are past the limit of "
                f"{most} tokens; shorten the request, or raise the limit (engine argument max_model_len)"
            )
        for tap in taps:
            space = space_of(tap.point.name)
            if space != "tokens" and any(space not in image.patches for image in layout.images):
                raise BadRequestError(f"tap '{tap.tap}': these embeddings enter the model after that point")
            if "answer" in tap.tap.selections and not isinstance(request.prompt, tuple):
                raise BadRequestError(f"tap '{tap.tap}': a raw prompt marks no answers; send messages")

    async def _run(self, request: Request, engine_input: Any, assembly: Assembly, priority: int) -> Record:
        from vlmtap.actors.engine import inputs

        with self._naming_errors(), self._inbox.expecting(assembly) as delivery:
            params = inputs.sampling_params(request, assembly.order, self._suppressed_tokens)
            stream = self._llm.generate(engine_input, params, str(assembly.order.key), priority=priority)
            results = [result async for result in stream]
            output = results[-1].outputs[0]
            if output.finish_reason not in ("stop", "length"):
                raise UnavailableError(f"the engine gave up on the request: {output.finish_reason}")
            token_ids = list(output.token_ids)[: request.sampling.max_new_tokens]
            await delivery.complete(token_ids)
        self._counts["cached_tokens"] += results[-1].num_cached_tokens or 0
        return await asyncio.to_thread(assembly.record, token_ids, output.text if token_ids else "")

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        from vllm.exceptions import VLLMClientError
        from vllm.v1.engine.exceptions import EngineDeadError, EngineGenerateError

        try:
            yield
        except VLLMClientError as error:
            raise BadRequestError(str(error)) from error
        except (EngineDeadError, EngineGenerateError, CaptureError) as error:
            self.check_health()  # If the engine died, the request is not at fault.
            raise CaptureError(str(error.__cause__ or error)) from error
