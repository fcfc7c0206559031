"""Sends one HTTP request, to an address that the caller has checked or through the environment's proxy."""

import logging
import os
import socket
import ssl
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

import requests
import urllib3
from cachetools import TTLCache, cached
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import ConnectTimeoutError
from urllib3.util import Url

from vlmtap.io.addresses import DEFAULT_PORTS
from vlmtap.io.credentials import redact

on_socket: ContextVar[Callable[[Any], None]] = ContextVar("on_socket")
"""A callback, set during a download, that receives each socket before the wait for a reply."""


class _ReportsSocket(HTTPConnection):
    def getresponse(self) -> urllib3.HTTPResponse:  # type: ignore[override]
        on_socket.get()(self.sock)
        return super().getresponse()


class _ReportsTLSSocket(_ReportsSocket, HTTPSConnection):
    pass


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _ReportsSocket


class _TLSPool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _ReportsTLSSocket


class _Managers(threading.local):
    """Each thread has its own connections, so that stopping one download never cuts another."""

    def __init__(self) -> None:
        self.by_proxy: dict[str | None, urllib3.PoolManager] = {}


_managers = _Managers()
os.register_at_fork(after_in_child=lambda: _managers.by_proxy.clear())


def proxy_for(url: Url) -> str | None:
    return requests.utils.select_proxy(url.url, requests.utils.get_environ_proxies(url.url))


@cached(TTLCache(1024, ttl=30), lock=threading.Lock())
def resolve(host: str) -> tuple[str, ...]:
    found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    return tuple(dict.fromkeys(str(address[0]) for *_, address in found))


@cached(TTLCache(1024, ttl=30), lock=threading.Lock())
def resolve_behind_proxy(host: str) -> tuple[str, ...]:
    """Like `resolve`, but return no addresses on a closed network, where only the proxy resolves names."""
    try:
        return resolve(host)
    except socket.gaierror:
        return ()


def send(
    url: Url, addresses: Sequence[str], proxy: str | None, headers: Mapping[str, str], timeout: float
) -> urllib3.BaseHTTPResponse:
    """Send a GET to one of `addresses`, and return the response with its body unread.

    The host name is not looked up again, because the answer could differ from the one that was checked.
    """
    options: dict[str, Any] = {
        "headers": {**headers, "Host": str(url.netloc)},
        "timeout": timeout,
        "retries": False,
        "redirect": False,
        "preload_content": False,
    }
    manager = _manager(proxy)
    tls: dict[str, Any] = {}
    if url.scheme == "https":
        tls = {"ssl_context": _tls_context(_authorities()), "server_hostname": str(url.host).strip("[]")}
    port = url.port or DEFAULT_PORTS[str(url.scheme)]
    if proxy and not tls:
        return manager.urlopen("GET", url._replace(fragment=None).url, **options)

    def send_to(host: str | None) -> urllib3.BaseHTTPResponse:
        pool = manager.connection_from_host(host, port, url.scheme, tls)
        return pool.urlopen("GET", url.request_uri, **options)

    if proxy:
        return send_to(url.host)
    for address in addresses[:-1]:
        with suppress(ConnectTimeoutError):  # A refused connection is one too.
            return send_to(address)
    return send_to(addresses[-1])


def _manager(proxy: str | None) -> urllib3.PoolManager:
    if proxy not in _managers.by_proxy:
        manager = urllib3.PoolManager()
        if proxy:
            proxy_url = requests.utils.prepend_scheme_if_needed(proxy, "http")
            manager = urllib3.ProxyManager(
                proxy_url, proxy_headers=requests.adapters.HTTPAdapter().proxy_headers(proxy_url)
            )
        manager.pool_classes_by_scheme = {"http": _Pool, "https": _TLSPool}
        _managers.by_proxy[proxy] = manager
    return _managers.by_proxy[proxy]


def _authorities() -> str:
    names = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR")
    return next(filter(None, map(os.environ.get, names)), requests.utils.DEFAULT_CA_BUNDLE_PATH)


@cache
def _tls_context(authorities: str) -> ssl.SSLContext:
    """Loading the certificates takes longer than preparing an image, so all connections share them."""
    if os.path.isdir(authorities):
        return ssl.create_default_context(capath=authorities)
    return ssl.create_default_context(cafile=authorities)


def _redact_log(record: logging.LogRecord) -> bool:
    """urllib3 logs whole URLs, as when a server's headers are malformed."""
    if on_socket.get(None):
        record.msg, record.args = redact(record.getMessage()), ()
    return True


for _logger in ("urllib3.connection", "urllib3.connectionpool", "urllib3.response"):
    logging.getLogger(_logger).addFilter(_redact_log)
