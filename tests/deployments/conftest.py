import socket
import threading

import httpx
import pytest
import uvicorn

from tests.deployments.fakes import FakeBackend
from vlmtap.deployments.ingress.api import build_api
from vlmtap.deployments.service_settings import ServiceSettings


class Server:
    """One real HTTP server on loopback, whose API each test replaces."""

    def __init__(self, listener):
        self.address = listener.getsockname()
        self.url = f"http://127.0.0.1:{self.address[1]}"
        self.http = httpx.Client(
            base_url=self.url, timeout=60, limits=httpx.Limits(max_keepalive_connections=0)
        )

    def configure(self, backend=None, **settings):
        self.backend = backend or FakeBackend()
        self._settings, self._api = ServiceSettings(**settings), None

    def post(self, **fields):
        return self.http.post("/v1/features", json=fields)

    def unfinished(self, path, body):
        """A connection that has posted the body. Closing it hangs up."""
        connection = socket.create_connection(self.address)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body)
        return connection

    async def __call__(self, scope, receive, send):
        self._api = self._api or build_api(self.backend, self._settings)
        await self._api(scope, receive, send)


@pytest.fixture(scope="package")
def running_server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server(listener)
        runner = uvicorn.Server(uvicorn.Config(server, lifespan="off", ws="none", log_config=None))
        thread = threading.Thread(target=runner.run, args=([listener],), daemon=True)
        thread.start()
        yield server
        runner.should_exit = True
        thread.join(30)


@pytest.fixture
def server(running_server, monkeypatch):
    monkeypatch.delenv("VLMTAP_API_KEY", raising=False)
    running_server.configure()
    return running_server
