"""A service that goes away, comes back, or is stopped by one row."""

import socket
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import pytest
import uvicorn

from tests.deployments.conftest import Server
from tests.deployments.fakes import INFO
from tests.streaming.backend import CountingBackend, expected_tokens, tokens_of
from vlmtap.errors import BadRequestError, UnavailableError, UsageError

COUNTS = [4] * 30


@contextmanager
def serving(port):
    with socket.create_server(("127.0.0.1", port)) as listener:
        server = Server(listener)
        server.configure(CountingBackend())
        runner = uvicorn.Server(uvicorn.Config(server, lifespan="off", ws="none", log_config=None))
        (thread := threading.Thread(target=runner.run, args=([listener],), daemon=True)).start()
        try:
            yield server
        finally:
            runner.should_exit = True
            thread.join()


def test_the_stream_waits_for_a_service_that_is_started_again(stream_of, caplog):
    with serving(0) as first:
        stream = stream_of(COUNTS, engine=first.url)
        batches = [next(rest := iter(stream))]
    (reader := threading.Thread(target=batches.extend, args=(rest,), daemon=True)).start()
    while "waiting for its service" not in caplog.text and reader.is_alive():
        reader.join(0.01)
    with serving(first.address[1]):
        reader.join()
    assert Counter(tokens_of(batches)) == expected_tokens(COUNTS) and stream.failed == 0


def test_a_service_that_stays_away_stops_the_stream_where_it_can_resume(stream_of):
    with serving(0) as first:
        stream = stream_of(COUNTS, engine=first.url, retry_for=0.05)
        batches = [next(rest := iter(stream))]
    with pytest.raises(UnavailableError, match=r"no features came for 0.05 s \(retry_for\): no answer from"):
        batches.extend(rest)
    (resumed := stream_of(COUNTS)).load_state_dict(stream.state_dict())
    assert Counter(tokens_of([*batches, *resumed])) == expected_tokens(COUNTS) and resumed.failed == 0


def test_a_service_that_comes_back_with_another_model_is_refused(stream_of, server):
    stream, other = stream_of(COUNTS), CountingBackend()
    other.info = replace(INFO, identity={"revision": "newer"})
    server.configure(other)
    with pytest.raises(UsageError, match="other weights"):
        list(stream)
    with pytest.raises(UsageError, match="other weights"):
        stream_of(COUNTS).load_state_dict(stream.state_dict())


def test_a_row_that_stops_the_engine_fails_alone(stream_of, server, caplog):
    stream, refusals = stream_of(COUNTS), 0
    poison = next(str(n) for n in range(2) if str(n) != server.backend.requests[0].id)

    def crash(request):
        nonlocal refusals
        refusals = 6 if request.id == poison else refusals - 1
        if refusals > 0:
            raise UnavailableError("the engine stopped")

    server.backend.before = crash
    counts = [-1 if str(number) == poison else count for number, count in enumerate(COUNTS)]
    assert Counter(tokens_of(stream)) == expected_tokens(counts) and stream.failed == 1
    assert f"row '{poison}': the service was lost each time" in caplog.text


def test_a_full_service_costs_no_row(stream_of, server):
    stream = stream_of(COUNTS)
    server.configure(CountingBackend(), max_requests=1)
    assert Counter(tokens_of(stream)) == expected_tokens(COUNTS)


def test_the_key_is_sent_and_a_wrong_one_is_not_retried(stream_of, server):
    server.configure(CountingBackend(), api_key="secret")
    assert len(tokens_of(stream_of([3], api_key="secret"))) == 3
    with pytest.raises(UsageError, match="key"):
        stream_of([3], api_key="wrong")


def test_a_service_that_comes_back_without_the_tap_fails_no_row(stream_of, server):
    def refuse(request):
        raise BadRequestError("this engine has no layer.1")

    stream = stream_of(COUNTS)
    server.backend.before = refuse
    with pytest.raises(UsageError, match=r"refuses a request that it answered before .*no layer.1"):
        list(stream)
    assert stream.failed == 0
