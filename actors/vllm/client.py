"""Wraps vLLM's async engine, converting between its types and errors and vlmtap's."""

import asyncio
import hashlib
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from typing import Any

from vllm import SamplingParams
from vllm.exceptions import VLLMClientError
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.exceptions import EngineDeadError, EngineGenerateError

from vlmtap.actors.families import Family
from vlmtap.actors.planning.plan import EnginePlan
from vlmtap.actors.preprocess.layout import PromptLayout
from vlmtap.actors.preprocess.packed_prompt import PackedPrompt
from vlmtap.actors.protocol import CapturePlan
from vlmtap.actors.vllm import inputs
from vlmtap.actors.vllm.request_metadata import NAN_LOGITS, capture_plan_args
from vlmtap.errors import BadRequestError, CaptureError, NotFiniteError, UnavailableError
from vlmtap.types.generation import GenerationConfig
from vlmtap.types.request import Request
from vlmtap.types.streaming import AnswerOptions, AnswerStream, Delta

_HEALTH_POLL_S = 1.0
_NEVER = -1e20
"""A logit bias that no temperature can overcome."""
_NO_OPTIONS = AnswerOptions()


@dataclass(frozen=True)
class Completion:
    """What vLLM generated for one request."""

    token_ids: list[int]
    text: str
    cached_tokens: int
    logprobs: list[float]
    aborted: bool
    """The request ended at a stop string or on NaN logits, so a step for it may still be running."""


class VllmClient:
    def __init__(self, llm: Any, family: Family, plan: EnginePlan) -> None:
        self.llm, self._family, self._generation = llm, family, plan.info.generation

    @property
    def max_tokens(self) -> int:
        """The context length, which vLLM may have lowered to fit its KV cache."""
        return self.llm.model_config.max_model_len

    def engine_input(self, prompt: PackedPrompt, key: int, run_tower: bool) -> Any:
        return inputs.engine_input(prompt, self._family, key, run_tower)

    async def render(self, prompt: PackedPrompt) -> tuple[Any, PromptLayout]:
        return await inputs.render_with_vllm(self.llm.renderer, prompt)

    async def ask_ranks(self, method: str, *args: object) -> list[Any]:
        """Call a method of every rank's worker."""
        return await self.unless_dead(self.llm.collective_rpc(method, args=args))

    async def unless_dead(self, answer: Awaitable[Any]) -> Any:
        """Await the engine core's answer to a call. vLLM would wait for ever if the core died meanwhile."""
        call = asyncio.ensure_future(answer)
        try:
            while not (await asyncio.wait([call], timeout=_HEALTH_POLL_S))[0]:
                if self.llm.errored:
                    raise EngineDeadError()
            return call.result()
        finally:
            call.cancel()

    async def complete(
        self,
        request: Request,
        engine_input: Any,
        capture_plan: CapturePlan,
        scored: bool,
        priority: int,
        only_token: int | None,
        answer: AnswerStream | None = None,
    ) -> Completion:
        """Run one request to its end, with its capture plan in the sampling parameters.

        `scored` asks for the log-probabilities of the sampled tokens. `only_token` forces every one of them.
        `answer` is given the tokens too, at the end or as they come.
        """
        sampling, options = request.sampling, answer.options if answer else _NO_OPTIONS
        seed = hashlib.shake_256(f"{sampling.seed}:{request.id}".encode()).digest(4)
        generation = (
            self._generation if sampling.max_new_tokens and only_token is None else GenerationConfig()
        )
        if answer and sampling.max_new_tokens:
            generation = options.override(generation)
        scored = scored or options.top_logprobs is not None
        params = SamplingParams(
            max_tokens=max(sampling.max_new_tokens, 1),  # vLLM refuses 0, so one is sampled and dropped.
            temperature=sampling.temperature,
            seed=int.from_bytes(seed, "little") if sampling.temperature else None,
            repetition_penalty=generation.repetition_penalty,
            top_k=generation.top_k,
            top_p=generation.top_p,
            min_tokens=min(generation.min_new_tokens, sampling.max_new_tokens),
            logit_bias=dict.fromkeys(generation.suppress_tokens, _NEVER) or None,
            allowed_token_ids=None if only_token is None else [only_token],
            logprobs=(options.top_logprobs or 0) if scored and sampling.max_new_tokens else None,
            stop=list(sampling.stop),
            detokenize=sampling.max_new_tokens > 0 or bool(sampling.stop),
            output_kind=RequestOutputKind.DELTA if options.incremental else RequestOutputKind.FINAL_ONLY,
            extra_args=capture_plan_args(capture_plan),
            skip_clone=True,  # No other request has these, so vLLM needs no deep copy.
        )
        # An edited request must not share prefix-cache blocks with any other.
        if capture_plan.changes:
            engine_input = engine_input | {"cache_salt": secrets.token_hex(16)}
        stream = self.llm.generate(engine_input, params, str(capture_plan.key), priority=priority)
        *earlier, result = await _collect(stream, answer)
        output = result.outputs[0]
        if output.stop_reason == NAN_LOGITS:
            if sampling.max_new_tokens:
                raise NotFiniteError("the logits are not finite")
        elif output.finish_reason not in ("stop", "length"):
            raise UnavailableError(f"the engine gave up on the request: {output.finish_reason}")
        if answer:
            answer.put(_delta(output) if sampling.max_new_tokens else Delta([], "", [], "length"))
        parts = [*(one.outputs[0] for one in earlier), output]
        token_ids = [token for part in parts for token in part.token_ids][: sampling.max_new_tokens]
        steps = (step for part in parts for step in part.logprobs or ())
        scores = [step[token].logprob for token, step in zip(token_ids, steps, strict=False)]
        return Completion(
            token_ids,
            "".join(part.text for part in parts) if token_ids else "",
            result.num_cached_tokens or 0,
            scores,
            isinstance(output.stop_reason, str),
        )

    @contextmanager
    def naming_errors(self, check_health: Callable[[], None]) -> Iterator[None]:
        """Convert vLLM's exceptions inside the block into vlmtap's."""
        try:
            yield
        except VLLMClientError as error:
            raise BadRequestError(str(error)) from error
        except (EngineDeadError, EngineGenerateError) as error:
            check_health()  # If the engine died, the request is not at fault.
            raise CaptureError(str(error.__cause__ or error)) from error
        except CaptureError:
            check_health()
            raise


async def _collect(stream: AsyncGenerator[Any], answer: AnswerStream | None) -> list[Any]:
    """Return all of vLLM's results for a request, and pass on those before the last as they come."""
    results = []
    async with aclosing(stream):
        async for result in stream:
            results.append(result)
            if answer and not result.finished:
                answer.put(_delta(result.outputs[0]))
    return results


def _delta(output: Any) -> Delta:
    logprobs = [{token: one.logprob for token, one in step.items()} for step in output.logprobs or ()]
    return Delta(list(output.token_ids), output.text, logprobs, output.finish_reason)
