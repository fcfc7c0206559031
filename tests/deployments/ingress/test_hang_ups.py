"""Work that a thread has begun cannot be cancelled, so it must keep counting after its client has left."""

import threading
import time

import pytest

from tests.deployments.fakes import png
from vlmtap.deployments.ingress import picture


@pytest.fixture
def decoder(monkeypatch):
    """Stands in for the decoding of a large picture, which lasts until it is released."""

    def preview(*_):
        preview.calls += 1
        preview.began.set()
        preview.release.wait(60)
        return b""

    preview.calls, preview.began, preview.release = 0, threading.Event(), threading.Event()
    monkeypatch.setattr(picture, "preview", preview)
    yield preview
    preview.release.set()


def hang_up_while_decoding(server, decoder):
    with server.unfinished("/v1/picture", png()):
        assert decoder.began.wait(60)
    time.sleep(0.2)  # Nothing shows when the service has seen the hang-up.


def test_pictures_are_decoded_one_at_a_time_even_if_their_clients_hang_up(server, decoder):
    for _ in range(3):
        hang_up_while_decoding(server, decoder)
    assert decoder.calls == 1
    decoder.release.set()
    assert server.http.post("/v1/picture", content=png()).status_code == 200


def test_a_request_keeps_its_place_until_its_thread_ends(server, decoder):
    server.configure(max_requests=1)
    hang_up_while_decoding(server, decoder)
    assert server.post().status_code == 429
    decoder.release.set()
    while (status := server.post().status_code) == 429:
        time.sleep(0.01)
    assert status == 200
