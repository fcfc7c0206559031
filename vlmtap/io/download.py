"""The HTTP downloader of jobs, `load` and the service. Each passes its own policy."""

import socket
import ssl
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urljoin

import requests
from urllib3 import BaseHTTPResponse, Retry
from urllib3.exceptions import HTTPError, InvalidHeader, MaxRetryError, NewConnectionError
from urllib3.exceptions import TimeoutError as SilenceError
from urllib3.util import Url, parse_url

from vlmtap.errors import BadRequestError, TooLargeError
from vlmtap.io import addresses, connections
from vlmtap.io.credentials import redact, without_credentials

_HEADERS = {"User-Agent": "vlmtap", "Accept": "*/*", "Accept-Encoding": "identity"}
_CHUNK_BYTES = 1 << 18
_RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)


@dataclass(frozen=True)
class DownloadPolicy:
    """The limits on one download. The defaults are those of jobs and `load`."""

    hosts: tuple[str, ...] | None = None
    """HOST[:PORT] or *.DOMAIN, which the URL and each redirect must match. None allows any host."""
    max_bytes: int = 64 << 20
    seconds: float = 120
    """For all attempts together, and the waits between them."""
    silence_seconds: float = 10
    max_redirects: int = 10
    retries: int = 3
    backoff_seconds: float = 0.5


DEFAULT_POLICY = DownloadPolicy()


class HostNotAllowedError(BadRequestError):
    """A URL, or a redirect from it, names a host that the policy does not list."""


class _TransientError(Exception):
    """An attempt failed, but another might succeed. The message goes after the URL."""

    def __init__(self, cause: str, retry_after: float | None = None) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


def download(url: str, policy: DownloadPolicy | None = None) -> bytes:
    """Download a file. A failure raises `BadRequestError`, with no credentials in its message."""
    return Download(url, policy or DEFAULT_POLICY).read()


class Download:
    """One download. It blocks its thread, and another thread may stop it."""

    def __init__(self, url: str, policy: DownloadPolicy) -> None:
        self._url, self._policy = url, policy
        self._name = without_credentials(url)[:300]
        self._retry = Retry(policy.retries, backoff_factor=policy.backoff_seconds)
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None

    def stop(self) -> None:
        """Ends the download with an error, even while it waits for the server."""
        with self._lock, suppress(OSError):  # The server may have closed the connection already.
            self._stopped.set()
            if self._socket:
                self._socket.shutdown(socket.SHUT_RDWR)

    def read(self) -> bytes:
        # A socket's timeout is not enough, since a server can send a byte now and then for ever.
        timer = threading.Timer(self._policy.seconds, self.stop)
        timer.daemon = True
        timer.start()
        watching = connections.on_socket.set(self._watch)
        try:
            return self._with_retries(time.monotonic() + self._policy.seconds)
        finally:
            connections.on_socket.reset(watching)
            timer.cancel()
            self._watch(None)

    def _watch(self, connected: Any) -> None:
        """Keeps a duplicate of the socket in use, which stays valid whenever urllib3 closes its own."""
        with self._lock:
            if self._socket:
                self._socket.close()
            self._socket = connected and socket.socket(fileno=socket.dup(connected.fileno()))
        if self._stopped.is_set():
            self.stop()

    def _with_retries(self, deadline: float) -> bytes:
        while True:
            try:
                return self._attempt()
            except _TransientError as error:
                cause, retry_after = str(error), error.retry_after
            self._check_time()
            try:
                self._retry = self._retry.increment()
            except MaxRetryError:
                raise self._error(cause) from None
            if retry_after and time.monotonic() + retry_after > deadline:
                raise self._error(f"{cause}, and asks for a wait of {retry_after:.0f} s; try again later")
            self._stopped.wait(retry_after or self._retry.get_backoff_time())

    def _attempt(self) -> bytes:
        try:
            response = self._follow_redirects()
            try:
                self._check_status(response)
                data = self._read_body(response)
            finally:
                _release(response)
        except BadRequestError:
            raise
        except (HTTPError, OSError, ValueError) as error:
            raise self._explained(error) from None
        self._check_time()  # A body of no stated length looks whole when it is cut off.
        return data

    def _follow_redirects(self) -> BaseHTTPResponse:
        """Cookies last for one chain of redirects, and the URL's password goes only to its own server."""
        link, cookies, after_public = self._url, requests.cookies.RequestsCookieJar(), False
        passwords: dict[tuple[object, ...], str] = {}
        for _ in range(self._policy.max_redirects + 1):
            self._check_time()
            # Unlike a session, a bare request does not read ~/.netrc.
            request = requests.Request("GET", link, _HEADERS).prepare()
            url = parse_url(str(request.url))._replace(auth=None)  # The password is in a header by now.
            request.url = url.url
            request.prepare_cookies(cookies)
            self._check_host(url)
            proxy = connections.proxy_for(url)
            found = self._checked_addresses(url, proxy, after_public)
            after_public = not found or any(map(addresses.is_public, found))
            headers = {name: str(value) for name, value in request.headers.items()}
            server = url.scheme, url.host, url.port
            if authorization := headers.get("Authorization") or passwords.get(server):
                headers["Authorization"] = passwords[server] = authorization
            response = connections.send(url, found, proxy, headers, self._policy.silence_seconds)
            if not (location := response.get_redirect_location()):
                return response
            requests.cookies.extract_cookies_to_jar(cookies, request, response)
            _release(response)
            # Headers are decoded as Latin-1, but servers write a location in UTF-8.
            link = urljoin(url.url, location.encode("latin-1").decode())
        raise self._error(f"redirects more than {self._policy.max_redirects} times")

    def _check_host(self, url: Url) -> None:
        if self._policy.hosts is not None and not addresses.is_allowed_host(url, self._policy.hosts):
            raise HostNotAllowedError(f"{self._name} leads to {(url.netloc or url.url)[:200]!r}")
        if url.scheme not in addresses.DEFAULT_PORTS:
            raise self._error(f"leads to {url.url[:200]!r}, which is not an http or https URL")

    def _checked_addresses(self, url: Url, proxy: str | None, after_public: bool) -> tuple[str, ...]:
        found = (connections.resolve_behind_proxy if proxy else connections.resolve)(str(url.host))
        for address in found:
            if reason := addresses.refusal(address, after_public):
                raise self._error(f"is refused, because {reason}")
        return found

    def _check_status(self, response: BaseHTTPResponse) -> None:
        cause = f"answered {response.status} {response.reason}"
        if response.status in _RETRIED_STATUSES:
            with suppress(InvalidHeader):
                raise _TransientError(cause, self._retry.get_retry_after(response))
            raise _TransientError(cause)
        if response.status != 200:
            raise self._error(cause)

    def _read_body(self, response: BaseHTTPResponse) -> bytes:
        data = bytearray()
        while chunk := response.read(_CHUNK_BYTES, decode_content=True):
            data += chunk
            if len(data) > self._policy.max_bytes:
                raise TooLargeError(f"{self._name} is larger than {self._policy.max_bytes:,} bytes")
        return bytes(data)

    def _check_time(self) -> None:
        if self._stopped.is_set():
            raise self._error(f"took more than {self._policy.seconds:g} s")

    def _explained(self, error: Exception) -> Exception:
        if isinstance(error, SilenceError) and not isinstance(error, NewConnectionError):
            return _TransientError(f"was silent for {self._policy.silence_seconds:g} s")
        root: BaseException = error
        while not isinstance(root, ValueError) and (earlier := root.__cause__ or root.__context__):
            root = earlier
        cause = f"cannot be downloaded: {' '.join(redact(str(root)).split())[:200] or type(root).__name__}"
        no_such_host = isinstance(root, socket.gaierror) and root.errno != socket.EAI_AGAIN
        if no_such_host or isinstance(root, ValueError | ssl.SSLCertVerificationError):
            return self._error(cause)
        return _TransientError(cause)

    def _error(self, cause: str) -> BadRequestError:
        return BadRequestError(f"{self._name} {redact(cause)}")


def _release(response: BaseHTTPResponse) -> None:
    """A connection whose reply was read to its end is back in its pool already. Any other is closed."""
    response.close()
    response.release_conn()
