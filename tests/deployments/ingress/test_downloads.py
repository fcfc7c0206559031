import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest
from urllib3.util import parse_url

from tests.deployments.fakes import png
from vlmtap.client import Client
from vlmtap.deployments.ingress import downloads
from vlmtap.deployments.service_settings import ServiceSettings
from vlmtap.errors import BadRequestError, TooLargeError, UsageError
from vlmtap.io.addresses import is_allowed_host
from vlmtap.types.settings import take_settings


class Files(BaseHTTPRequestHandler):
    """/size/N is an image of N bytes, /to/URL redirects there, and /loop redirects to itself."""

    def do_GET(self):
        self.server.seen.append(self.path)
        kind, _, rest = self.path[1:].partition("/")
        self.send_response({"size": 200, "to": 302, "loop": 302}.get(kind, 404))
        self.send_header("Location", unquote(rest) or self.path)
        self.end_headers()
        if kind == "size":
            self.wfile.write(png().ljust(int(rest)))

    def log_message(self, *_):
        pass


@pytest.fixture
def hosts(server):
    """An allowed host and a forbidden one."""
    pair = [ThreadingHTTPServer(("127.0.0.1", 0), Files) for _ in range(2)]
    for host in pair:
        host.seen, host.url = [], f"http://127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=(0.005,), daemon=True).start()
    server.configure(image_hosts=[pair[0].url.removeprefix("http://")], max_body_mb=1)
    yield pair
    for host in pair:
        host.shutdown()
        host.server_close()


@pytest.fixture(scope="module")
def client(running_server):
    with Client(running_server.url) as client:
        yield client


def test_an_allowed_host_is_fetched_through_its_redirects(server, client, hosts):
    client.extract(images=[f"{hosts[0].url}/to//size/0", png(), f"{hosts[0].url}/size/0"])
    assert server.backend.requests[0].images == (png(),) * 3


def test_another_host_is_never_contacted(server, client, hosts, tmp_path):
    allowed, forbidden = hosts
    (path := tmp_path / "a.png").write_bytes(png())
    for url in (
        f"{forbidden.url}/size/0",
        f"{allowed.url}/to/{quote(forbidden.url)}/size/0",
        f"{allowed.url}@{forbidden.url.removeprefix('http://')}/size/0",
        f"{allowed.url}/to/{quote(path.as_uri())}",
    ):
        with pytest.raises(BadRequestError, match="image_hosts"):
            client.extract(url)
    server.configure()
    with pytest.raises(BadRequestError, match="--image-host"):
        client.extract(f"{forbidden.url}/size/0")
    assert forbidden.seen == []


def test_downloads_share_the_body_limit(server, client, hosts):
    half, more = (f"{hosts[0].url}/size/{size}" for size in (500_000, 500_001))
    client.extract(images=[half, half])
    with pytest.raises(TooLargeError, match="max_body_mb"):
        client.extract(images=[half, more])


def test_a_failed_download_says_why(client, hosts, monkeypatch):
    for path, words in (
        ("/gone", "answered 404"),
        ("/loop", "more than 5 times"),
        ("x/", "cannot be downloaded"),
    ):
        with pytest.raises(BadRequestError, match=words):
            client.extract(hosts[0].url + path)
    monkeypatch.setattr(downloads, "DOWNLOAD_SECONDS", 0)
    with pytest.raises(BadRequestError, match="within 0 s"):
        client.extract(f"{hosts[0].url}/size/0")


def test_an_error_does_not_repeat_the_url_s_credentials(client, hosts):
    for host in hosts:
        with pytest.raises(BadRequestError, match="/gone") as refused:
            client.extract(host.url.replace("//", "//me:hush@") + "/gone?X-Amz-Signature=hush")
        assert "hush" not in str(refused.value)


def test_a_hang_up_ends_the_download(server):
    with socket.create_server(("127.0.0.1", 0)) as host:
        address = f"127.0.0.1:{host.getsockname()[1]}"
        server.configure(image_hosts=[address])
        with server.unfinished("/v1/features", json.dumps({"images": [f"http://{address}/a"]}).encode()):
            download, _ = host.accept()
            assert download.recv(4096).startswith(b"GET /a ")
        with download:
            download.settimeout(20)  # The download's own limit is longer.
            assert download.recv(1) == b""


def test_hosts_match_by_whole_name_and_port():
    hosts = ServiceSettings(image_hosts=["A.test", "*.b.test", "c.test:443", "[::1]:81"]).image_hosts
    allowed = [
        "http://a.test",
        "https://A.TEST:443",
        "http://x.y.b.test",
        "https://c.test",
        "http://[::1]:81",
    ]
    refused = ["http://a.test:81", "http://a.test.x", "http://xa.test", "ftp://a.test", "http://c.test"]
    refused += ["http://b.test", "http://xb.test", "http://x.b.test:81", "http://1:81"]
    assert [url for url in allowed + refused if is_allowed_host(parse_url(url), hosts)] == allowed


@pytest.mark.parametrize("host", ["*", "https://a.test", "a.test/images", ""])
def test_a_host_that_is_not_one_is_refused(host):
    with pytest.raises(UsageError, match=r"images\.example\.com"):
        take_settings(ServiceSettings, {"image_hosts": [host]})
