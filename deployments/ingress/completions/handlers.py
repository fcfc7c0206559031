"""The handlers of OpenAI's generation routes."""

import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers

from vlmtap.deployments.ingress.completions import logprobs
from vlmtap.deployments.ingress.completions.hidden_states import HiddenStatesFolder, asks_for_hidden_states
from vlmtap.deployments.ingress.completions.reply import ReplyWriter
from vlmtap.deployments.ingress.completions.schema import (
    ChatBody,
    CompletionBody,
    GenerationBody,
    RenderBody,
    parse_body,
)
from vlmtap.deployments.ingress.dispatcher import Dispatcher
from vlmtap.deployments.ingress.event_stream import EventStream
from vlmtap.deployments.ingress.schema import PlainTextBody
from vlmtap.deployments.service_settings import MEGABYTE, ServiceSettings
from vlmtap.deployments.threads import in_thread
from vlmtap.deployments.tokenizer_options import TokenizerOptions
from vlmtap.errors import TooLargeError
from vlmtap.types import wire
from vlmtap.types.request import Request
from vlmtap.types.request_fields import DEFAULT_ID
from vlmtap.types.settings import validate
from vlmtap.types.streaming import AnswerOptions, Delta

_SCORE_BYTES = 64
"""About what one log-probability and its token take in a reply."""

_Deltas = AsyncGenerator[tuple[int, Delta]]


class CompletionHandlers:
    def __init__(self, dispatcher: Dispatcher, settings: ServiceSettings) -> None:
        self._dispatcher, self._settings = dispatcher, settings
        self._backend, self._catalog = dispatcher.backend, dispatcher.backend.info.catalog
        folder = settings.hidden_states_dir
        self._hidden_states = HiddenStatesFolder(folder, self._catalog, settings) if folder else None

    async def completions(self, _: Headers, content: bytes) -> Response:
        return await self._answer(await in_thread(parse_body, CompletionBody, content))

    async def chat(self, _: Headers, content: bytes) -> Response:
        return await self._answer(await in_thread(parse_body, ChatBody, content))

    async def render(self, _: Headers, content: bytes) -> Response:
        body = await in_thread(parse_body, RenderBody, content)
        self._dispatcher.check_call(body.model, 1)
        most = body.truncate_prompt_tokens
        (request,) = await self._prompts(body, (), to_be_cut=most is not None)
        token_ids = await self._backend.prompt_token_ids(request)
        if most is not None:
            token_ids = token_ids[:most] if body.truncation_side == "right" else token_ids[-most:]
        return JSONResponse({"token_ids": token_ids})

    async def _answer(self, body: GenerationBody) -> Response:
        self._dispatcher.check_call(body.model, count := len(body.inputs) * body.n)
        self._check_scores(body)
        folder = self._hidden_states if asks_for_hidden_states(body) else None
        own_taps, own_columns = (folder.taps, folder.columns) if folder else ((), [])
        if body.echoes and body.alternatives is not None:
            own_taps += logprobs.prompt_taps(body.alternatives)
            own_columns = [*own_columns, *logprobs.PROMPT_COLUMNS]
        limits = self._dispatcher.shared_limits(count)
        if folder and own_taps == folder.taps and not body.taps:  # The file is no part of the reply.
            limits = replace(
                limits, max_feature_bytes=folder.token_bytes * self._dispatcher.builder.max_tokens
            )
        prompts = await self._prompts(body, (*body.taps, *own_taps))
        requests = [self._sample(prompt, body, number) for prompt in prompts for number in range(body.n)]
        deltas = self._dispatcher.generate_all(requests, limits, _answer_options(body))
        writer = ReplyWriter(body, self._catalog.model, self._backend.detokenize, own_columns)
        if body.stream:
            return EventStream(_chunks(deltas, writer, body.stream_options.include_usage))
        return Response(await _whole_reply(deltas, writer, folder), media_type=wire.JSON)

    async def _prompts(
        self, body: GenerationBody, taps: tuple[str, ...], to_be_cut: bool = False
    ) -> list[Request]:
        """Returns a request for each prompt. Only the first decodes the tensors, which all of them share."""
        length = body.max_new_tokens
        common = {"taps": taps, "edits": (), "stop": body.stop, "temperature": body.temperature}
        common["max_new_tokens"] = 1 if length is None else length
        first, *others = (common | one for one in body.inputs)
        first |= {"edits": body.edits, "tensors": body.tensors}
        bodies = await in_thread(lambda: [validate(PlainTextBody, one) for one in (first, *others)])
        requests = await self._dispatcher.builder.build(bodies, to_be_cut=to_be_cut)
        if isinstance(body, ChatBody):
            return [await self._dispatcher.retokenized(requests[0], _tokenizer_options(body))]
        return [replace(request, edit_settings=requests[0].edit_settings) for request in requests]

    def _sample(self, prompt: Request, body: GenerationBody, number: int) -> Request:
        """Returns the request for one of a prompt's `n` answers. The first samples as /v1/features does."""
        seed = body.seed
        if seed is None:
            seed = secrets.randbits(63) if body.temperature else 0
        sampling = prompt.sampling.model_copy(update={"seed": seed, "max_new_tokens": self._length(body)})
        return replace(prompt, id=f"{DEFAULT_ID}-{number}" if number else DEFAULT_ID, sampling=sampling)

    def _length(self, body: GenerationBody) -> int:
        return self._dispatcher.builder.max_tokens if body.max_new_tokens is None else body.max_new_tokens

    def _check_scores(self, body: GenerationBody) -> None:
        if body.alternatives is None or body.stream:
            return
        echoed = [len(one) * body.echo for one in body.prompt] if isinstance(body, CompletionBody) else [0]
        tokens = sum(min(count + self._length(body), self._dispatcher.builder.max_tokens) for count in echoed)
        if tokens * body.n * (body.alternatives + 1) * _SCORE_BYTES > self._settings.max_reply_mb * MEGABYTE:
            raise TooLargeError(
                f"the log-probabilities could come to more than {self._settings.max_reply_mb} MB "
                "(max_reply_mb); ask for fewer of them, for fewer prompts or for a lower max_tokens"
            )


def _answer_options(body: GenerationBody) -> AnswerOptions:
    return AnswerOptions(
        incremental=body.stream,
        top_logprobs=body.alternatives,
        fit_to_context=body.max_new_tokens is None,
        top_k=None if body.top_k is None else max(body.top_k, 0),
        top_p=body.top_p,
        repetition_penalty=body.repetition_penalty,
    )


def _tokenizer_options(body: ChatBody) -> TokenizerOptions:
    """A flag that asks for what happens anyway is dropped, since a video cannot be tokenised with flags."""
    usual = body.messages[-1].role != "assistant" and not body.continue_final_message
    return TokenizerOptions(
        None if body.add_generation_prompt == usual else body.add_generation_prompt,
        body.continue_final_message,
        body.add_special_tokens,
        enable_thinking=body.chat_template_kwargs.enable_thinking,
    )


async def _chunks(deltas: _Deltas, writer: ReplyWriter, include_usage: bool) -> AsyncGenerator[bytes]:
    async with aclosing(deltas):
        async for index, delta in deltas:
            choice = await writer.choice(index, delta)
            yield await in_thread(writer.encode, [choice]) if delta.record else writer.encode([choice])
    if include_usage:
        yield writer.encode([], usage=writer.usage)


async def _whole_reply(deltas: _Deltas, writer: ReplyWriter, folder: HiddenStatesFolder | None) -> bytes:
    choices, more = [], {}
    async with aclosing(deltas):
        async for index, delta in deltas:
            choices.append(await writer.choice(index, delta))
            if folder:
                more["kv_transfer_params"] = {
                    "hidden_states_path": await in_thread(folder.write, delta.record)
                }
    choices.sort(key=lambda choice: choice["index"])
    return await in_thread(partial(writer.encode, choices, usage=writer.usage, **more))
