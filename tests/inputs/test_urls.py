import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from tests.inputs.corpora import read, write
from tests.inputs.test_images import UPRIGHT, oriented
from vlmtap.corpus import fetch

PHOTO = oriented(6)


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.visits[self.path] += 1
        first = self.server.visits[self.path] == 1
        if self.path == "/silent":
            self.server.closing.wait()
            return
        body = {"/page": b"<html>", "/huge": bytes(20_000)}.get(self.path, PHOTO)
        self.send_response({"/dead": 404, "/moved": 302, "/busy": 503 if first else 200}.get(self.path, 200))
        self.send_header("Location", "/a,b")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body[:10] if self.path == "/cut" and first else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(fetch, "RETRY_WAITS", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.visits, server.closing = Counter(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.shutdown()


def test_a_url_list(tmp_path, site, monkeypatch):
    monkeypatch.setattr(fetch, "MAX_DOWNLOAD_BYTES", 10_000)
    good, bad = (
        ["/a,b", "/moved", "/busy", "/cut"],
        {"/dead": "404", "/page": "HTML", "/huge": "10,000 bytes"},
    )
    requests, failures = read(
        write(tmp_path, {"urls.txt": "\n".join(site.url + path for path in [*good, *bad])})
    )
    for path in good:
        assert np.array_equal(requests[site.url + path].images[0], UPRIGHT)
    for path, cause in bad.items():
        assert cause in failures[site.url + path].cause
        assert site.visits[path] == 1


@pytest.mark.parametrize(
    ("limit", "seconds", "path", "cause"),
    [("SILENCE_SECONDS", 0.05, "/silent", "silent"), ("DOWNLOAD_SECONDS", 0, "/photo", "took more than")],
)
def test_a_slow_server_is_given_up(tmp_path, site, monkeypatch, limit, seconds, path, cause):
    monkeypatch.setattr(fetch, limit, seconds)
    failure = read(write(tmp_path, {"urls.csv": f"id,url\na,{site.url}{path}"}))[1]["a"]
    assert failure.stage == "read"
    assert cause in failure.cause
