"""`engine.map` after Ctrl-C."""

import signal
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from vlmtap.errors import UsageError
from vlmtap.local import engine as local


class Thread:
    """Answers a request with its prompt, at once unless that is in `held`."""

    def __init__(self, held=()):
        self.engine = SimpleNamespace(info=SimpleNamespace(batch_size=1), extract=lambda request: request)
        self.held = {prompt: Future() for prompt in held}

    def submit(self, prompt):
        if prompt in self.held:
            return self.held[prompt]
        (future := Future()).set_result(prompt)
        return future

    def stop(self):
        pass


@pytest.fixture(autouse=True)
def prompts_as_requests(monkeypatch):
    monkeypatch.setattr(local, "build_request", lambda fields, info: fields["prompt"])


def rows(text):
    return [{"prompt": letter} for letter in text]


def test_a_row_that_was_awaited_comes_next():
    def interrupt(*_):
        raise KeyboardInterrupt

    thread = Thread(held="b")
    results = local.LocalEngine(thread).map(rows("abcd"))
    assert next(results) == "a"
    handler = signal.signal(signal.SIGUSR1, interrupt)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
        next(results)
    signal.signal(signal.SIGUSR1, handler)
    thread.held["b"].set_result("b")
    assert list(results) == list("bcd")


def test_a_row_that_was_being_copied_is_started_again(monkeypatch):
    interrupts = {"c": KeyboardInterrupt()}

    def build_request(fields, info):
        if error := interrupts.pop(fields["prompt"], None):
            raise error
        return fields["prompt"] + fields["id"]

    monkeypatch.setattr(local, "build_request", build_request)
    results = local.LocalEngine(Thread()).map(rows("abcd"))
    assert next(results) == "a0"
    with pytest.raises(KeyboardInterrupt):
        next(results)
    assert list(results) == ["b1", "c2", "d3"]


def test_an_interrupt_inside_the_source_ends_with_an_error_that_names_the_row():
    def source():
        yield from rows("ab")
        raise KeyboardInterrupt

    results = local.LocalEngine(Thread()).map(source())
    assert next(results) == "a"
    with pytest.raises(KeyboardInterrupt):
        next(results)
    assert next(results) == "b"
    with pytest.raises(UsageError, match="while they made row 2"):
        next(results)


def test_rows_that_nobody_waits_for_are_cancelled():
    thread = Thread(held="b")
    assert next(local.LocalEngine(thread).map(rows("ab"))) == "a"
    assert thread.held["b"].cancelled()
