"""The engine: runs requests through vLLM and returns their features as records."""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from vlmtap.actors.engine.added_heads import with_added_head
from vlmtap.actors.engine.admission import Admission, RequestLease
from vlmtap.actors.engine.first_use_check import refuse_unverifiable, verify_on_first_use
from vlmtap.actors.engine.limits import (
    BUDGET_BYTES,
    ByteBudget,
    check_edit_arrays,
    check_limits,
    fitted_to_context,
    most_tokens,
)
from vlmtap.actors.engine.outputs import OutputReceiver, OutputRouter
from vlmtap.actors.engine.record_builder import RecordBuilder
from vlmtap.actors.engine.self_test import check_first_request
from vlmtap.actors.engine.submission import SubmissionGroups
from vlmtap.actors.pixel_buffer import SharedPixelBuffer
from vlmtap.actors.planning.plan import EnginePlan
from vlmtap.actors.planning.token_names import with_token_ids
from vlmtap.actors.preloaded import PreloadedProcess
from vlmtap.actors.preprocess.layout import PromptLayout
from vlmtap.actors.preprocess.packed_prompt import PackedPrompt
from vlmtap.actors.preprocess.selections import with_matches
from vlmtap.actors.protocol import DeferredOps, RankReport, space_of
from vlmtap.actors.vllm.error_relay import WorkerErrorRelay
from vlmtap.actors.vllm.launch import launch
from vlmtap.errors import BadRequestError, NotFiniteError, UnavailableError
from vlmtap.types.catalog import BoundEdit, BoundTap
from vlmtap.types.engine_info import Limits, check_token_limit
from vlmtap.types.record import PreparedInput, Record, RunRequest
from vlmtap.types.request import Request
from vlmtap.types.streaming import AnswerStream

if TYPE_CHECKING:
    from vlmtap.actors.vllm.client import VllmClient

_BATCHES_ADMITTED = 3
"""How many batches' worth of requests may be in flight at once."""
_SMALL_RECORD_BYTES = 1 << 20
"""A smaller record is built on the event loop, since handing it to a thread would cost more."""
_NO_LIMITS = Limits()

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Prepared:
    """A request that has been preprocessed, with its taps and edits bound to the model."""

    request: Request
    taps: tuple[BoundTap, ...]
    edits: tuple[BoundEdit, ...]
    prompt: PackedPrompt
    lease: RequestLease
    rendered: Any
    """vLLM's input, if vLLM's own processor made it, as it does for a model with no family file."""
    answer: AnswerStream | None


@dataclass(frozen=True)
class _Attempt:
    """One run of a prepared request. A request whose result is not finite gets a second attempt."""

    request: Request
    builder: RecordBuilder
    engine_input: Callable[[], Any]
    """Builds vLLM's input, which is left until the request's group is submitted."""
    lease: RequestLease
    answer: AnswerStream | None


class Engine:
    """One loaded model. Create it with `start`, and send it requests with `extract` or `admit`."""

    def __init__(
        self,
        plan: EnginePlan,
        admission: Admission,
        vllm: "VllmClient",
        receiver: OutputReceiver,
        error_relay: WorkerErrorRelay,
    ) -> None:
        self.plan, self._admission = plan, admission
        self.info = replace(plan.info, max_tokens=vllm.max_tokens)
        self._vllm, self._llm, self._receiver, self._error_relay = vllm, vllm.llm, receiver, error_relay
        self._naming_errors = partial(vllm.naming_errors, self.check_health)
        self._bind = lru_cache(self._bind_taps)
        self._has_logits = self._has_output_head_weights = False
        self._output_head_error: str | None = None
        self._keys = itertools.count()
        self._adding_head = asyncio.Lock()
        # Urgent requests have queues of their own, so that they never wait behind a job's rows.
        self._budgets = {urgent: ByteBudget(BUDGET_BYTES) for urgent in (False, True)}
        self._in_flight = {
            urgent: asyncio.Semaphore(_BATCHES_ADMITTED * self.info.batch_size) for urgent in (False, True)
        }
        self._groups = SubmissionGroups()
        self._stages: Counter[str] = Counter()
        self._router = OutputRouter()
        self._counts: Counter[str] = Counter()
        self._receiving = asyncio.create_task(self._receive())

    @classmethod
    async def start(
        cls,
        plan: EnginePlan,
        host: str | None = None,
        engines_on_node: int = 1,
        *,
        preloaded: PreloadedProcess | None = None,
        report: Callable[[str], None] | None = None,
    ) -> "Engine":
        """Load the model, run the start-up checks and return the engine.

        `host` is this node's address. It is needed only if the ranks span several nodes. A caller that has
        work to do first can start `preloaded` before it. `report` is called with the name of each stage.
        """
        core, say = preloaded or PreloadedProcess(), report or _log.info

        def load() -> tuple[str | None, Admission, "VllmClient"]:
            say("Checking the model's files")
            head_error = plan.source.materialise()
            admission = on_failure.enter_context(closing(Admission(plan, engines_on_node, core)))
            return head_error, admission, launch(plan, host is not None, engines_on_node, core, say)

        with ExitStack() as on_failure:
            on_failure.callback(core.close)
            await asyncio.to_thread(refuse_unverifiable, plan)
            receiver = on_failure.enter_context(closing(OutputReceiver(host)))
            error_relay = on_failure.enter_context(closing(WorkerErrorRelay()))
            try:
                head_error, admission, vllm = await asyncio.to_thread(load)
                engine = cls(plan, admission, vllm, receiver, error_relay)
                on_failure.callback(engine.shutdown)
                await asyncio.to_thread(plan.source.check_unchanged)  # Files can change while they load.
                say("Checking a first request")
                await engine._connect()
                await check_first_request(engine)
                engine._has_output_head_weights = head_error is None
                await verify_on_first_use(engine)
                engine._output_head_error = head_error
            except Exception as error:
                raise error_relay.cause_of_failed_start(error) from error
            on_failure.pop_all()
        return engine

    @property
    def has_output_head(self) -> bool:
        """Whether taps can read logits."""
        return self._has_logits and self._has_output_head_weights

    async def extract(self, request: Request, limits: Limits = _NO_LIMITS) -> Record:
        """Run one request and return its record."""
        async with self.admit(request, limits) as run:
            return await run()

    @asynccontextmanager
    async def admit(
        self,
        request: Request,
        limits: Limits = _NO_LIMITS,
        *,
        urgent: bool = False,
        answer: AnswerStream | None = None,
    ) -> AsyncIterator[RunRequest]:
        """Preprocess a request, reserve memory for its pixels and features, and yield a function to run it.

        The memory stays reserved until the block ends, so a slow consumer of records slows admission down.
        `answer` receives the generated tokens. A request that has one needs no taps.
        """
        self.info.generation.check(request.sampling.max_new_tokens, request.sampling.temperature)
        async with AsyncExitStack() as held:
            await held.enter_async_context(self._in_flight[urgent])
            with self._groups.expecting():
                # The preparer's slot is held while waiting for memory, so that pixels cannot pile up.
                async with self._admission.preparer_slot(request, urgent):
                    lease = held.enter_context(self._admission.leasing(request))
                    with self._naming_errors(), self._in_stage("preparing"):
                        prepared = await self._prepare(request, limits, lease, answer)
                        attempt = self._attempt(prepared, limits)
                    size = attempt.builder.feature_bytes + prepared.prompt.nbytes
                    await held.enter_async_context(self._budgets[urgent].hold(size))
            if not urgent:
                await self._groups.join(size)
            with self._in_stage("admitted"):
                yield partial(self._answer, prepared, attempt, 0 if urgent else 1)

    async def run_isolated(
        self, requests: Sequence[Request], token: int, *, uncompiled: bool
    ) -> list[Record]:
        """Run requests for the self-test: in one batch, with no cache, and generating only `token`.

        The engine must be idle.
        """
        with self._naming_errors(), ExitStack() as leases:
            prepared = [
                await self._prepare(
                    request, _NO_LIMITS, leases.enter_context(self._admission.leasing(request))
                )
                for request in requests
            ]
            attempts = [self._attempt(one, _NO_LIMITS, skip_prefix_cache=True) for one in prepared]
            await self._vllm.unless_dead(self._llm.reset_encoder_cache())
            await self._vllm.ask_ranks("begin_self_test", uncompiled)
            await self._vllm.unless_dead(self._llm.pause_generation(mode="keep", clear_cache=False))
            runs = [asyncio.create_task(self._run(attempt, 0, token)) for attempt in attempts]
            while self._llm.get_num_unfinished_requests() + sum(run.done() for run in runs) < len(runs):
                await asyncio.sleep(0.01)
            await self._vllm.unless_dead(self._llm.resume_generation())
            await asyncio.gather(*runs, return_exceptions=True)
            await self._vllm.ask_ranks("end_self_test")
        return [run.result() for run in runs]

    async def add_head(self, name: str, path: Path) -> None:
        """Load another head on every rank, for the requests that come after."""
        async with self._adding_head:
            with self._naming_errors():
                catalog = await with_added_head(self.info.catalog, name, path, self._vllm.ask_ranks)
            self.info = replace(self.info, catalog=catalog)
            self._bind.cache_clear()

    async def token_ids(self, text: str) -> list[int]:
        return (await self.layout(Request("text", text))).token_ids

    async def layout(self, request: Request) -> PromptLayout:
        """Preprocess a request, and return its token ids and the positions of its images."""
        async with self._admission.preparer_slot(request, urgent=True):
            return (await self._admission.prepare(request, RequestLease(None))).layout

    async def prepared_input(self, request: Request) -> PreparedInput:
        """The token ids and pixel hashes that this engine makes of a request. The model does not run."""
        async with self._admission.preparer_slot(request, urgent=True):
            with self._naming_errors(), self._admission.leasing(request) as lease:
                prompt = (await self._prepare(request, _NO_LIMITS, lease)).prompt
        return PreparedInput(prompt.layout.token_ids, prompt.hashes)

    def waits_for(self) -> str:
        """Name the current bottleneck: the store, the engine, the preparers or the input."""
        running, preparing = self._stages["running"], self._stages["preparing"]
        if self._stages["admitted"] - running > running:
            return "the store"
        if running >= self.info.batch_size or (running and not preparing):
            return "the engine"
        return "preparers" if preparing else "input"

    def check_health(self) -> None:
        """Raise UnavailableError if vLLM or the channel from the ranks has died."""
        if self._llm.errored:
            raise UnavailableError(f"the engine died: {self._error_relay.cause_of_death()}")
        if self._receiving.done():
            raise UnavailableError("the engine's capture channel failed") from self._receiving.exception()

    async def stats(self) -> dict[str, Any]:
        """Counters of this process and of each rank. Asking the ranks pauses the engine for a step."""
        ranks = await self._vllm.ask_ranks("capture_stats")
        held = (
            len(self._router) + len(self._admission) + sum(budget.held for budget in self._budgets.values())
        )
        return {**self._counts, "held": held, "ranks": ranks}

    async def reports(self) -> list[RankReport]:
        with self._naming_errors():
            return msgspec.convert(await self._vllm.ask_ranks("capture_report"), list[RankReport])

    def shutdown(self) -> None:
        self._receiving.cancel()
        self._receiver.close()
        self._llm.shutdown()
        self._admission.close()
        self._error_relay.close()

    async def _receive(self) -> None:
        async for step_output in self._receiver.step_outputs():
            self._router.deliver(step_output)

    async def _connect(self) -> None:
        """Connect the ranks to the receiver, and use pixel buffers if every rank can open them."""
        ask_ranks, channel = self._vllm.ask_ranks, (self._receiver.address, self._receiver.secret)
        self._has_logits = any(await ask_ranks("connect_capture", *channel))
        self._bind(self.info.checked_taps)
        with closing(SharedPixelBuffer()) as pixel_buffer:
            if all(await ask_ranks("reaches_pixel_buffer", pixel_buffer.address)):
                self._admission.use_pixel_buffers(partial(ask_ranks, "capture_stats"))

    @contextmanager
    def _in_stage(self, stage: str) -> Iterator[None]:
        """Count a request as being in `stage`, for `waits_for`."""
        self._stages[stage] += 1
        try:
            yield
        finally:
            self._stages[stage] -= 1

    def _bind_taps(self, texts: tuple[str, ...]) -> tuple[BoundTap, ...]:
        taps = self.info.catalog.bind(texts)
        for tap in taps:
            if not self._has_logits and tap.reads_head:
                raise BadRequestError(
                    f"tap '{tap.tap}': this model's output head is quantised, or is not one linear layer; "
                    "tap final, and apply the head to its rows"
                )
        return with_token_ids(
            taps, self._admission.prompt_processor.tokenizer, self.info.catalog.op_sizes.vocabulary
        )

    async def _prepare(
        self, request: Request, limits: Limits, lease: RequestLease, answer: AnswerStream | None = None
    ) -> _Prepared:
        taps = () if answer and not request.taps else self._bind(request.taps)
        edits = self.info.catalog.bind_edits(
            request.edit_settings.edits, request.edit_settings.tensors, request.sampling.max_new_tokens
        )
        check_edit_arrays(edits, request.edit_settings.tensors, limits)
        prompt, rendered = await self._admission.prepare(request, lease), None
        if prompt.pictures:
            rendered, layout = await self._vllm.render(prompt)
            layout = with_matches(layout, request, self._admission.prompt_processor.tokenizer)
            prompt = replace(prompt, layout=layout)
        if answer and answer.options.fit_to_context:
            request = fitted_to_context(request, len(prompt.layout.token_ids), most_tokens(limits, self.info))
        self._check(request, taps, edits, prompt.layout, limits)
        return _Prepared(request, taps, edits, prompt, lease, rendered, answer)

    def _attempt(self, prepared: _Prepared, limits: Limits, skip_prefix_cache: bool = False) -> _Attempt:
        key, prompt, stages = next(self._keys), prepared.prompt, self.plan.settings.pipeline_parallel
        default_edits = prepared.request.edit_settings.edits == self.info.default_edit_settings.edits
        builder = RecordBuilder(
            key,
            prepared.request,
            prepared.taps,
            prompt.layout,
            skip_prefix_cache,
            prepared.edits,
            stages,
            default_edits,
        )
        check_limits(builder, limits, self.info)

        def engine_input() -> Any:
            return prepared.rendered or self._vllm.engine_input(prompt, key, builder.needs_tower)

        return _Attempt(prepared.request, builder, engine_input, prepared.lease, prepared.answer)

    def _check(
        self,
        request: Request,
        taps: Sequence[BoundTap],
        edits: Sequence[BoundEdit],
        layout: PromptLayout,
        limits: Limits,
    ) -> None:
        """Refuse what this engine cannot do for the request, now that its tokens are known."""
        if request.sampling.max_new_tokens and not self.info.can_generate:
            raise BadRequestError(
                "this engine runs only the blocks that its taps need, so it cannot generate; "
                "start it with --tap final too"
            )
        if self._output_head_error and (
            request.sampling.max_new_tokens or any(tap.reads_head for tap in taps)
        ):
            raise BadRequestError(self._output_head_error)
        most = most_tokens(limits, self.info)
        check_token_limit(
            len(layout.token_ids), len(layout.image_positions), request.sampling.max_new_tokens, most
        )
        places = [(f"tap '{one.tap}'", one.tap, one.point) for one in taps]
        for name, place, point in places + [
            (f"edit '{one.edit}'", one.edit.place, one.point) for one in edits
        ]:
            space = space_of(point.name)
            if space != "tokens" and any(space not in image.patches for image in layout.images):
                raise BadRequestError(f"{name}: these embeddings enter the model after that point")
            if "answer" in (*place.selections, *place.queries) and not isinstance(request.prompt, tuple):
                raise BadRequestError(f"{name}: a raw prompt marks no answers; send messages")

    async def _answer(self, prepared: _Prepared, attempt: _Attempt, priority: int) -> Record:
        record = await self._run_until_finite(prepared, attempt, priority)
        record.hashes = prepared.prompt.hashes
        return record

    async def _run_until_finite(self, prepared: _Prepared, attempt: _Attempt, priority: int) -> Record:
        try:
            return await self._run(attempt, priority)
        except NotFiniteError as error:
            if attempt.answer and attempt.answer.started:
                raise error.explained(self.info.catalog.dtype) from None
        # An overflow can spread back to the blocks of a prefix, which another request may have cached.
        self._counts["repeats"] += 1
        try:
            return await self._run(self._attempt(prepared, _NO_LIMITS, skip_prefix_cache=True), priority)
        except NotFiniteError as error:
            raise error.explained(self.info.catalog.dtype) from None

    async def _run(self, attempt: _Attempt, priority: int, only_token: int | None = None) -> Record:
        """Submit one attempt to vLLM, wait for all of its rows and build its record."""
        request, builder = attempt.request, attempt.builder
        with self._naming_errors(), self._router.expecting(builder) as pending, self._in_stage("running"):
            earlier, attempt.lease.on_ranks = attempt.lease.on_ranks, True
            done = await self._vllm.complete(
                request,
                attempt.engine_input(),
                builder.capture_plan,
                builder.scores_output,
                priority,
                only_token,
                attempt.answer,
            )
            attempt.lease.on_ranks = earlier or done.aborted
            await pending.complete(done.token_ids)
        self._counts["cached_tokens"] += done.cached_tokens
        record = partial(builder.record, done.token_ids, done.text, done.logprobs)
        if builder.feature_bytes < _SMALL_RECORD_BYTES and not builder.needs_ranks:
            return record()
        with self._naming_errors():
            return await asyncio.to_thread(record, partial(self._on_ranks, asyncio.get_running_loop()))

    def _on_ranks(self, loop: asyncio.AbstractEventLoop, work: DeferredOps) -> bytes:
        """Have the ranks apply deferred operations. This pauses the engine for a step."""
        call = self._vllm.ask_ranks("apply_deferred_ops", msgspec.msgpack.encode(work))
        return b"".join(asyncio.run_coroutine_threadsafe(call, loop).result())
