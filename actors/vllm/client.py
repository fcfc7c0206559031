"""Wraps vLLM's async engine, converting between its types and errors and vlmtap's."""

import asyncio
import hashlib
import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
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

_HEALTH_POLL_S = 1.0
_NEVER = -1e20
"""A logit bias that no temperature can overcome."""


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
    ) -> Completion:
        """Run one request to its end, with its capture plan in the sampling parameters.

        `scored` asks for the log-probabilities of the sampled tokens. `only_token` forces every one of them.
        """
        sampling = request.sampling
        seed = hashlib.shake_256(f"{sampling.seed}:{request.id}".encode()).digest(4)
        generation = (
            self._generation if sampling.max_new_tokens and only_token is None else GenerationConfig()
        )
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
            logprobs=0 if scored and sampling.max_new_tokens else None,
            stop=list(sampling.stop),
            detokenize=sampling.max_new_tokens > 0 or bool(sampling.stop),
            output_kind=RequestOutputKind.FINAL_ONLY,
            extra_args=capture_plan_args(capture_plan),
        )
        # An edited request must not share prefix-cache blocks with any other.
        if capture_plan.changes:
            engine_input = engine_input | {"cache_salt": secrets.token_hex(16)}
        stream = self.llm.generate(engine_input, params, str(capture_plan.key), priority=priority)
        *_, result = [result async for result in stream]
        output = result.outputs[0]
        if output.stop_reason == NAN_LOGITS:
            if sampling.max_new_tokens:
                raise NotFiniteError("the logits are not finite")
        elif output.finish_reason not in ("stop", "length"):
            raise UnavailableError(f"the engine gave up on the request: {output.finish_reason}")
        token_ids = list(output.token_ids)[: sampling.max_new_tokens]
        scores = [step[token].logprob for token, step in zip(token_ids, output.logprobs or (), strict=False)]
        return Completion(
            token_ids,
            output.text if token_ids else "",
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
