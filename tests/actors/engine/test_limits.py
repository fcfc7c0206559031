"""The limits that only the engine can check, on its real admission with no vLLM behind it."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from tests.deployments.fakes import INFO
from vlmtap.actors import engine
from vlmtap.actors.engine import admission
from vlmtap.actors.preprocess.layout import PromptLayout
from vlmtap.actors.preprocess.prompt_processor import PreparedPrompt
from vlmtap.errors import TooLargeError
from vlmtap.types.engine_info import Limits
from vlmtap.types.request import Request
from vlmtap.types.settings import EngineSettings, SamplingSettings


@pytest.fixture
def new_engine(monkeypatch):
    vllm = mock.Mock(naming_errors=nullcontext, max_tokens=INFO.max_tokens)
    nowhere = np.empty(0, np.int64)
    prompt_processor = SimpleNamespace(
        prepare=lambda request: PreparedPrompt(PromptLayout(request.prompt, (), nowhere, nowhere), ()),
        tokenizer=None,
    )
    monkeypatch.setattr(admission, "PromptProcessor", lambda *_, **__: prompt_processor)
    plan = mock.MagicMock(info=INFO, settings=EngineSettings(model="fake", preparers=0))
    return lambda: engine.Engine(plan, admission.Admission(plan, 1), vllm, mock.MagicMock(), None)


@pytest.fixture
def admits(new_engine):
    async def admit(request, limits):
        async with new_engine().admit(request, limits) as run:
            return callable(run)

    return lambda request, limits: asyncio.run(admit(request, limits))


def test_the_token_limit_counts_the_prompt_and_the_new_tokens(admits):
    request = Request("a", [1] * 5, sampling=SamplingSettings(max_new_tokens=2))
    assert admits(request, Limits(max_tokens=7))
    with pytest.raises(TooLargeError, match="limit of 6 tokens"):
        admits(request, Limits(max_tokens=6))


def test_the_reply_limit_counts_the_bytes_of_every_tap(admits):
    request = Request("a", [1] * 5, taps=("final:all", "final:last"))
    size = 5 * 8 * 2 + 8 * 4
    assert admits(request, Limits(max_feature_bytes=size))
    with pytest.raises(TooLargeError, match=f"limit of {size - 1} on a reply's size"):
        admits(request, Limits(max_feature_bytes=size - 1))


def test_an_urgent_request_passes_the_rows_that_wait_for_room(new_engine, monkeypatch):
    monkeypatch.setattr(engine.engine, "BUDGET_BYTES", 1)
    admitted = []

    async def admit(shared, name, urgent=False):
        async with shared.admit(Request(name, [1]), urgent=urgent):
            admitted.append(name)

    async def scenario():
        async with (shared := new_engine()).admit(Request("fills the budget", [1])):
            rows = [asyncio.create_task(admit(shared, "job")) for _ in range(9)]
            await asyncio.create_task(admit(shared, "http", urgent=True))
        await asyncio.gather(*rows)

    asyncio.run(scenario())
    assert admitted == ["http", *["job"] * 9]


def test_counting_a_prompts_tokens_waits_for_a_free_preparer(new_engine, monkeypatch):
    """`truncate_prompt_tokens` needs the count, for which the prompt's images are decoded."""
    preparing, peaks = set(), []

    async def prepare(self, request, lease):
        preparing.add(request.id)
        await asyncio.sleep(0)
        peaks.append(len(preparing))
        preparing.remove(request.id)
        return SimpleNamespace(layout=request.id)

    async def scenario():
        shared = new_engine()
        return await asyncio.gather(*(shared.layout(Request(name, [1])) for name in "abcdef"))

    monkeypatch.setattr(admission.Admission, "prepare", prepare)
    assert asyncio.run(scenario()) == list("abcdef")
    assert max(peaks) == admission._THREADS
