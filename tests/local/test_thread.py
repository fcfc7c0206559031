"""The thread of `load`'s engine, with a stand-in for the engine."""

import asyncio
import signal
import threading
from unittest import mock

import pytest

from vlmtap.errors import UnavailableError, UsageError
from vlmtap.local import thread


class Engine:
    shutdowns = 0

    @classmethod
    async def start(cls, plan, **_):
        if plan == "wrong":
            raise UsageError("no such model")
        engine = cls()
        engine.blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        return engine

    async def extract(self, request):
        return request or await asyncio.Future()

    def shutdown(self):
        self.shutdowns += 1


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    monkeypatch.setattr(thread, "Engine", Engine)
    monkeypatch.setattr(thread, "PreloadedProcess", mock.Mock)
    before = set(threading.enumerate())
    yield
    assert set(threading.enumerate()) <= before


def test_closing_ends_the_engine_once_and_fails_what_waits():
    with thread.EngineThread("plan") as running:
        waiting = running.submit(running.engine.extract(None))
        assert running.extract("a") == "a"
    running.close()
    assert running.engine.shutdowns == 1 and signal.SIGINT in running.engine.blocked
    for call in (waiting.result, lambda: running.extract("a")):
        with pytest.raises(UnavailableError, match="closed"):
            call()


def test_a_failed_start_gives_its_cause():
    with pytest.raises(UsageError, match="no such model"):
        thread.EngineThread("wrong")
