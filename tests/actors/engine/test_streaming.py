"""An answer's way through the real engine and its client, with a script in vLLM's place."""

import asyncio
from contextlib import aclosing
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from tests.deployments.fakes import INFO
from vlmtap.actors import engine
from vlmtap.actors.engine import admission
from vlmtap.actors.preprocess.layout import PromptLayout
from vlmtap.actors.preprocess.prompt_processor import PreparedPrompt
from vlmtap.errors import CaptureError, TooLargeError
from vlmtap.types.engine_info import Limits
from vlmtap.types.request import Request
from vlmtap.types.settings import EngineSettings, SamplingSettings
from vlmtap.types.streaming import AnswerOptions, AnswerStream

client = pytest.importorskip("vlmtap.actors.vllm.client")

REQUEST = Request("a", [1, 2], taps=(), sampling=SamplingSettings(max_new_tokens=3))
STREAMED = AnswerOptions(incremental=True)


def step(text, finish_reason=None, stop_reason=None):
    tokens = [*text.encode()]
    logprobs = [{token: SimpleNamespace(logprob=-1.0), 0: SimpleNamespace(logprob=-0.5)} for token in tokens]
    output = SimpleNamespace(
        token_ids=tokens, text=text, logprobs=logprobs, finish_reason=finish_reason, stop_reason=stop_reason
    )
    return SimpleNamespace(outputs=[output], finished=finish_reason is not None, num_cached_tokens=0)


OVERFLOW = step("", "error", client.NAN_LOGITS)


class ScriptedVllm:
    """Each call of `generate` plays the next run. A run that does not finish waits to be aborted."""

    errored = False
    model_config = SimpleNamespace(max_model_len=INFO.max_tokens)

    def __init__(self, *runs):
        self.runs, self.params, self.aborted = list(runs), [], False

    async def generate(self, _, params, *__, **___):
        self.params.append(params)
        for result in self.runs.pop(0):
            yield result
        if not result.finished:
            try:
                await asyncio.Event().wait()
            finally:
                self.aborted = True


@pytest.fixture
def answer(monkeypatch):
    nowhere = np.empty(0, np.int64)
    prompt_processor = SimpleNamespace(
        prepare=lambda request: PreparedPrompt(PromptLayout(request.prompt, (), nowhere, nowhere), ()),
        tokenizer=None,
    )
    monkeypatch.setattr(admission, "PromptProcessor", lambda *_, **__: prompt_processor)
    monkeypatch.setattr(client.VllmClient, "engine_input", lambda *_: {})
    monkeypatch.setattr(engine.Engine, "check_health", lambda _: None)
    plan = mock.MagicMock(info=INFO, settings=EngineSettings(model="fake", preparers=0))

    async def collect(llm, options, limits=Limits(), most=None):  # noqa: B008
        vllm = client.VllmClient(llm, None, plan)
        running = engine.Engine(plan, admission.Admission(plan, 1), vllm, mock.MagicMock(), None)
        stream, deltas = AnswerStream(options), []

        async def run():
            async with running.admit(REQUEST, limits, answer=stream) as admitted:
                return await admitted()

        async with aclosing(stream.deltas(run())) as arriving:
            async for delta in arriving:
                deltas.append(delta)
                if len(deltas) == most:
                    break
        return deltas

    return lambda *arguments, **options: asyncio.run(collect(*arguments, **options))


def test_the_deltas_add_up_to_the_record(answer):
    llm = ScriptedVllm([step("a"), step("b"), step("c", "length")])
    deltas = answer(llm, AnswerOptions(incremental=True, top_logprobs=1, top_p=0.5))
    assert [(delta.text, delta.finish_reason) for delta in deltas] == [
        ("a", None),
        ("b", None),
        ("c", "length"),
    ]
    assert deltas[0].logprobs == [{97: -1.0, 0: -0.5}]
    assert (deltas[-1].record.output_token_ids, deltas[-1].record.output_text) == ([97, 98, 99], "abc")
    assert (llm.params[0].output_kind.name, llm.params[0].logprobs) == ("DELTA", 1)


def test_a_token_arrives_before_the_answer_ends_and_leaving_aborts_the_request(answer):
    llm = ScriptedVllm([step("a")])
    assert [delta.text for delta in answer(llm, STREAMED, most=1)] == ["a"]
    assert llm.aborted


def test_an_overflow_is_run_again_only_while_no_token_has_left(answer):
    (delta,) = answer(llm := ScriptedVllm([OVERFLOW], [step("abc", "length")]), AnswerOptions())
    assert (delta.text, llm.params[0].output_kind.name) == ("abc", "FINAL_ONLY")
    with pytest.raises(CaptureError, match="overflows"):
        answer(ScriptedVllm([step("a"), OVERFLOW], [step("abc", "length")]), STREAMED)


def test_an_answer_of_no_given_length_gets_what_the_prompt_leaves(answer):
    fitting = AnswerOptions(fit_to_context=True)
    answer(llm := ScriptedVllm([step("ab", "length")]), fitting, Limits(max_tokens=4))
    assert llm.params[0].max_tokens == 2
    with pytest.raises(TooLargeError, match="limit of 2 tokens"):
        answer(llm, fitting, Limits(max_tokens=2))
