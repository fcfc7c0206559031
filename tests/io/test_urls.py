import base64
import gzip
import logging
import socket
import ssl
import subprocess
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import numpy as np
import pytest

from tests.corpus.corpora import read, rows_of, write
from tests.io.test_images import UPRIGHT, oriented
from vlmtap.errors import BadRequestError, TooLargeError
from vlmtap.io import addresses, connections
from vlmtap.io import download as downloads
from vlmtap.io.download import DownloadPolicy, download
from vlmtap.jobs.rows import rows_to_requests
from vlmtap.types.settings import PromptSettings, SamplingSettings

PHOTO = oriented(6)
QUICK = DownloadPolicy(max_bytes=10_000, backoff_seconds=0)


class Site(BaseHTTPRequestHandler):
    """/to/URL redirects there, and /wait/N is busy at first and asks for a wait of N seconds."""

    def do_GET(self):
        self.server.visits[self.path] += 1
        self.server.headers.append(self.headers)
        first = self.server.visits[self.path] == 1
        kind, _, rest = self.path[1:].partition("?")[0].partition("/")
        if kind == "silent":
            self.server.closing.wait()
            return
        if kind == "drip":
            with suppress(ConnectionError):
                self.wfile.write(b"HTTP/1.0 200 OK\r\n" + (b"\r\n" if rest == "body" else b"Slow: "))
                while not self.server.closing.wait(0.01):
                    self.wfile.write(b"x")
            return
        bodies = {"page": b"<html>", "huge": bytes(20_000), "bomb": gzip.compress(bytes(20_000))}
        body = bodies.get(kind, PHOTO)
        statuses = {"dead": 404, "down": 503, "to": 302} | ({"busy": 503, "wait": 429} if first else {})
        self.send_response(statuses.get(kind, 200))
        self.send_header("Content-Length", str(len(body)))
        extra = {
            "to": {"Location": unquote(rest), "Set-Cookie": "seen=1; Path=/"},
            "wait": {"Retry-After": rest},
            "bomb": {"Content-Encoding": "gzip"},
            "odd": {"no name": "x"},
        }
        for name, value in extra.get(kind, {}).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body[:10] if kind == "cut" and first else body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(address="127.0.0.1", tls=None):
    with ThreadingHTTPServer((address, 0), Site) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.visits, server.headers, server.closing = Counter(), [], threading.Event()
        server.url = f"http://{address}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(downloads, "DEFAULT_POLICY", QUICK)
    with serving() as server:
        yield server


@pytest.fixture
def other():
    with serving("127.0.0.2") as server:
        yield server


def test_a_url_list(tmp_path, site):
    good = ["/a,b", "/to//a,b", "/busy", "/cut", "/wait/never"]
    bad = {"/dead": "404", "/page": "HTML", "/huge": "10,000 bytes", "/to/file:///a": "not an http"}
    requests, failures = read(
        write(tmp_path, {"urls.txt": "\n".join(site.url + path for path in [*good, *bad])})
    )
    for path in good:
        assert np.array_equal(requests[site.url + path].images[0], UPRIGHT)
    for path, cause in bad.items():
        assert cause in failures[site.url + path].cause
        assert site.visits[path] == 1


def test_the_feeder_leaves_urls_to_the_preparers(tmp_path, site):
    rows = rows_of(write(tmp_path, {"urls.csv": f"id,url\na,{site.url}/a"}))
    (request,), _ = rows_to_requests(rows, PromptSettings(), SamplingSettings(), ("final",), refer=True)
    assert request.images[0].blob["location"] == f"{site.url}/a".encode()
    assert not site.visits


@pytest.mark.parametrize(
    ("limit", "path", "cause"),
    [
        ({"silence_seconds": 0.05}, "/silent", "silent"),
        ({"seconds": 0.2}, "/drip/headers", "took more than"),
        ({"seconds": 0.2}, "/drip/body", "took more than"),
    ],
)
def test_a_slow_server_is_given_up(site, limit, path, cause):
    with pytest.raises(BadRequestError, match=cause):
        download(site.url + path, replace(QUICK, **limit))


def test_the_limit_counts_bytes_after_decompression(site):
    with pytest.raises(TooLargeError):
        download(f"{site.url}/bomb")
    assert download(f"{site.url}/bomb", DownloadPolicy()) == bytes(20_000)


def test_retries_wait_as_long_as_the_server_asks(site, monkeypatch):
    waits, one = [], downloads.Download(f"{site.url}/wait/7", QUICK)
    monkeypatch.setattr(one._stopped, "wait", waits.append)
    assert (one.read(), waits) == (PHOTO, [7])
    with pytest.raises(BadRequestError, match="a wait of 900 s"):
        download(f"{site.url}/wait/900")
    with pytest.raises(BadRequestError, match="answered 503"):
        download(f"{site.url}/down")
    assert (site.visits["/wait/900"], site.visits["/down"]) == (1, 4)


def test_netrc_is_not_sent(site, tmp_path, monkeypatch):
    (netrc := tmp_path / ".netrc").write_text("default login me password hush")
    monkeypatch.setenv("NETRC", str(netrc))
    read(write(tmp_path / "corpus", {"urls.txt": f"{site.url}/to//a"}))
    assert {headers["Authorization"] for headers in site.headers} == {None}


def test_a_url_s_password_and_cookies_go_only_to_its_own_server(site, other):
    download(f"{site.url.replace('//', '//me:hush@')}/to/{site.url}/to/{other.url}/a")
    download(f"{site.url}/a")
    basic = "Basic " + base64.b64encode(b"me:hush").decode()
    sent = [(headers["Authorization"], headers["Cookie"]) for headers in site.headers + other.headers]
    assert sent == [(basic, None), (basic, "seen=1"), (None, None), (None, None)]


def test_credentials_stay_out_of_causes_and_logs(site, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "urllib3")
    base = site.url.replace("//", "//me:hush@")
    urls = [f"{base}{path}?X-Amz-Signature=hush" for path in ("/odd", "/dead", "/down", "/huge", "x/port")]
    urls.append("ftp://me:hush@127.0.0.1:0/a.png")
    table = "\n".join(["id,image", *(f"{n},{url}" for n, url in enumerate(urls))])
    _, failures = read(write(tmp_path, {"urls.csv": table}))
    assert sorted(failures) == list("12345")
    assert "/odd" in caplog.text
    assert "hush" not in caplog.text + str(failures)


@pytest.mark.parametrize(
    "address",
    ["169.254.1.1", "fe80::1%eth0", "::ffff:169.254.1.1", "64:ff9b::a9fe:101", "fd00:ec2::1"],
)
def test_the_rule_refuses_link_local_and_metadata_addresses(address):
    assert "link-local" in addresses.refusal(address, redirected_from_public=False)


@pytest.mark.parametrize(
    "address",
    ["127.0.0.1", "10.1.2.3", "192.168.0.1", "100.64.0.1", "0.0.0.0", "::1", "fc00::1", "::ffff:10.0.0.1"],
)
def test_the_rule_allows_a_private_address_unless_a_public_one_redirects_there(address):
    assert addresses.refusal(address, redirected_from_public=False) is None
    assert "private address" in addresses.refusal(address, redirected_from_public=True)


@pytest.mark.parametrize("address", ["93.184.215.14", "2606:2800::1", "64:ff9b::5db8:d70e"])
def test_the_rule_allows_public_addresses(address):
    assert addresses.refusal(address, redirected_from_public=True) is None


def test_the_rule_is_applied_before_each_connection(site, other, monkeypatch):
    """Two servers on loopback play the parts."""
    monkeypatch.setattr(addresses, "is_public", lambda address: address == "127.0.0.1")
    with pytest.raises(BadRequestError, match=r"private address 127\.0\.0\.2"):
        download(f"{site.url}/to/{other.url}/a")
    assert not other.visits
    assert download(f"{other.url}/to/{site.url}/a") == PHOTO


def test_a_name_is_looked_up_once_and_its_certificate_is_checked(site, tmp_path, monkeypatch):
    pem = tmp_path / "site.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=a -addext subjectAltName=DNS:files.test"
    subprocess.run([*command.split(), "-keyout", tmp_path / "key", "-out", pem], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem, tmp_path / "key")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(pem))
    monkeypatch.setattr(connections, "resolve", lambda _: ("127.0.0.3", "127.0.0.1"))
    with serving(tls=tls) as server, socket.socket() as closed:
        closed.bind(("127.0.0.3", server.server_port))
        assert download(f"https://files.test:{server.server_port}/a") == PHOTO
        with pytest.raises(BadRequestError, match="certificate"):
            download(f"https://other.test:{server.server_port}/a")
    assert [headers["Host"] for headers in server.headers] == [f"files.test:{server.server_port}"]


def test_the_environment_s_proxy_is_used(site, monkeypatch):
    def unknown(_):
        raise socket.gaierror

    monkeypatch.setattr(connections, "resolve", unknown)
    monkeypatch.setenv("http_proxy", site.url.replace("//", "//me:hush@"))
    monkeypatch.setenv("no_proxy", "localhost")
    assert download("http://files.test/a?b=1") == PHOTO
    assert list(site.visits) == ["http://files.test/a?b=1"]
    assert site.headers[0]["Proxy-Authorization"].startswith("Basic ")
