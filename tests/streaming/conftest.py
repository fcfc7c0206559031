import pytest

import vlmtap
from tests.deployments.conftest import running_server, server  # noqa: F401
from tests.streaming.backend import TAP, CountingBackend, corpus
from vlmtap.streaming import service


@pytest.fixture
def stream_of(server, monkeypatch):  # noqa: F811
    """Makes a stream of rows with the given numbers of tokens. Its buffer holds 25 tokens."""
    monkeypatch.setattr(service, "FIRST_PAUSE_S", 0.002)
    server.configure(CountingBackend(), max_requests=8)

    def make(counts, engine=server.url, **options):
        defaults = {"buffer_bytes": 1200, "read_ahead_bytes": 40_000, "tap": TAP}
        if options.get("unit") != "request":
            defaults["batch_size"] = 8
        return vlmtap.stream(corpus(counts), engine, **defaults | options)

    return make
