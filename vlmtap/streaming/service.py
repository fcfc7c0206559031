"""Runs a stream's requests on an HTTP service, and waits for it when it restarts."""

import json
import logging
import random
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import pyarrow as pa
import requests

from vlmtap.client import Fields, error_in_reply, request_body, request_headers
from vlmtap.errors import RequestError, TooLargeError, UnavailableError, UsageError, VlmtapError
from vlmtap.streaming.engines import Run
from vlmtap.types import wire
from vlmtap.types.fingerprint import FINGERPRINT_HEADER
from vlmtap.types.keywords import EditKeywords
from vlmtap.types.record import Record
from vlmtap.types.request import Page, Prefill, Request, StoredEmbeddings

FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 5
_CHUNK_BYTES = 512 << 10
_CONNECT_S, _ANSWER_S = 10, 600
_ATTEMPTS_TOGETHER, _ATTEMPTS_ALONE = 2, 2
"""A row fails if the service is lost during each of these, although it has recovered in between."""

logger = logging.getLogger(__name__)


class _FullError(UnavailableError):
    """The service is running, but has as many requests as it takes."""


class _EngineCrashError(RequestError):
    stage = "engine"


class Service:
    """A running service. Unless `edits` names some, the service's own apply."""

    is_shared = True
    reads_files = False

    def __init__(self, url: str, api_key: str | None, retry_for: float, edits: EditKeywords) -> None:
        self.url, self.headers, self.retry_for = url.rstrip("/"), request_headers(url, api_key), retry_for
        self.edit_fields = request_body(None, (), Fields(**edits))
        self.fingerprint: str | None = None
        self.good_body: bytes | None = None
        """A request that has been answered. If it is answered again, the service has recovered."""
        with closing(_Connection(self, 1)) as connection:
            described = connection.describe()
        self.default_taps = tuple(described["default_taps"])
        self.most_requests: int = described["limits"]["max_requests"]

    @contextmanager
    def connect(self, threads: int) -> Iterator[Run]:
        with closing(_Connection(self, threads)) as connection:
            yield connection.run


class _Connection:
    """One process's connections to a service.

    It uses `requests`, which can read a reply in large pieces. httpx reads one in many small pieces,
    each of which takes the interpreter's lock from the training loop.
    """

    def __init__(self, service: Service, threads: int) -> None:
        self._service = service
        self._session = requests.Session()
        self._session.mount(service.url, requests.adapters.HTTPAdapter(pool_maxsize=threads))
        self._session.headers.update(service.headers | {"Accept-Encoding": "identity"})
        if "Authorization" in service.headers:
            self._session.auth = lambda request: request  # Otherwise, ~/.netrc would replace the key.
        self._closed, self._recovering = threading.Event(), threading.Lock()
        self._end = "the stream was closed"
        """Why requests are refused once `_closed` is set."""
        self._last_answered = 0.0
        """When the newest request that got its features was sent."""

    def close(self) -> None:
        self._closed.set()
        self._session.close()

    def describe(self) -> dict[str, Any]:
        content, _ = self._send("GET", "/v1/taps", None)
        try:
            return json.loads(bytes(content))
        except ValueError:
            raise UsageError(f"{self._service.url} answers, but it is not a vlmtap service") from None

    def run(self, request: Request) -> Record:
        body = json.dumps(self._service.edit_fields | _as_body(request)).encode()
        if self._service.good_body is None:
            return self._post_until_answered(body, UnavailableError)
        try:
            return self._post_across_restarts(body)
        except RequestError:
            # A service that came back with other taps or limits would refuse every row.
            refused_at = time.monotonic()
            with self._recovering:
                self._confirm_working(refused_at)
            raise

    def _post_across_restarts(self, body: bytes) -> Record:
        for _ in range(_ATTEMPTS_TOGETHER):
            try:
                return self._post_until_answered(body, _FullError)
            except UnavailableError as error:
                lost_at = time.monotonic()
                with self._recovering:
                    self._wait_for_recovery(lost_at, error)
        # This row may be what stops the engine, so the other lost requests wait while it runs.
        with self._recovering:
            for _ in range(_ATTEMPTS_ALONE):
                try:
                    return self._post_until_answered(body, _FullError)
                except UnavailableError as error:
                    cause = str(error)
                    self._wait_for_recovery(time.monotonic(), error)
        raise _EngineCrashError(f"the service was lost each time that it ran this row: {cause}")

    def _wait_for_recovery(self, lost_at: float, error: UnavailableError) -> None:
        if self._closed.is_set():
            raise UnavailableError(self._end)
        if self._last_answered < lost_at:
            logger.warning("The stream is waiting for its service: %s", error)
        self._confirm_working(lost_at)

    def _confirm_working(self, since: float) -> None:
        """Return once a request that was sent after `since` has been answered."""
        assert self._service.good_body is not None
        try:
            if self._last_answered < since:
                self._post_until_answered(self._service.good_body, UnavailableError)
        except RequestError as error:
            raise UsageError(
                f"{self._service.url} now refuses a request that it answered before ({error}); "
                "start it as it was"
            ) from None

    def _post_until_answered(self, body: bytes, retried: type[UnavailableError]) -> Record:
        """Send a request again after each error of this type, until nothing is answered for too long."""
        started, pause = time.monotonic(), FIRST_PAUSE_S
        while not self._closed.is_set():
            try:
                return self._post(body)
            except retried as error:
                if time.monotonic() - max(started, self._last_answered) >= self._service.retry_for:
                    self._end = f"no features came for {self._service.retry_for:g} s (retry_for): {error}"
                    self._closed.set()
            # Jitter keeps requests that were refused together from coming back together.
            self._closed.wait(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE_S)
        raise UnavailableError(self._end)

    def _post(self, body: bytes) -> Record:
        service, sent_at = self._service, time.monotonic()
        content, fingerprint = self._send("POST", "/v1/features", body)
        if service.good_body is None:
            service.fingerprint, service.good_body = fingerprint, body
        if fingerprint != service.fingerprint:
            raise UsageError(
                f"{service.url} now runs other weights, settings, heads or default edits than when the "
                "stream began; start it as it was"
            )
        self._last_answered = max(self._last_answered, sent_at)
        return wire.record_from_safetensors(content)

    def _send(self, method: str, path: str, body: bytes | None) -> tuple[memoryview, str | None]:
        url = self._service.url
        try:
            with self._session.request(
                method,
                url + path,
                data=body,
                headers={"Content-Type": wire.JSON},
                timeout=(_CONNECT_S, _ANSWER_S),
                stream=True,
            ) as response:
                content = _read_reply(response)
        except requests.RequestException as error:
            raise UnavailableError(
                f"no answer from {url} ({type(error).__name__}); is `vlmtap serve` running?"
            ) from error
        if response.status_code == 200:
            return content, response.headers.get(FINGERPRINT_HEADER)
        if response.status_code == 429:
            raise _FullError(f"{url} is full")
        # While a service restarts, Serve's proxy or a load balancer answers, with 404 or a server error.
        text = " ".join(bytes(content[:200]).decode(errors="replace").split())
        described = f"{url} answered {response.status_code}: {text}"
        if (own := error_in_reply(bytes(content))) is None:
            raise TooLargeError(described) if response.status_code == 413 else UnavailableError(described)
        # The service's unexpected errors may come from one row, or from a restart.
        raise UnavailableError(str(own)) if type(own) is VlmtapError else own


def _read_reply(response: requests.Response) -> memoryview:
    """Read a body into memory from Arrow's allocator.

    With glibc's, each thread keeps the blocks that it has freed, and the process grows by hundreds of MB.
    """
    body, size = pa.allocate_buffer(int(response.headers.get("Content-Length", 0)), resizable=True), 0
    for chunk in response.iter_content(_CHUNK_BYTES):
        if (end := size + len(chunk)) > body.size:  # A proxy may have compressed it, or dropped its length.
            body.resize(2 * end)
        memoryview(body).cast("B")[size:end], size = chunk, end
    return memoryview(body).cast("B")[:size]


def _as_body(request: Request) -> dict[str, Any]:
    """Write a corpus's request as the body of `POST /v1/features`, without its edits."""
    fields: dict[str, Any] = {"id": request.id, "taps": request.taps, **request.sampling.model_dump()}
    if any(isinstance(image, StoredEmbeddings) for image in request.images):
        raise UsageError(
            "a store's embeddings need the prompts that they were stored with, which a service does not "
            "take; stream them through an engine from vlmtap.load"
        )
    if video := request.video:
        fields |= {"video": video.source, "fps": video.fps, "frames": video.frames}
        fields |= {"start": video.start, "end": video.end}
    if isinstance(request.prompt, tuple):
        slot = {"type": "video" if video else "image"}
        fields["messages"] = []
        for turn in request.prompt:
            if isinstance(turn, Prefill):
                (fields["prefill"],) = turn.content
                continue
            parts = [{"type": "text", "text": x} if isinstance(x, str) else slot for x in turn.content]
            fields["messages"].append({"role": turn.role, "content": parts})
    else:
        fields |= {"prompt": request.prompt, "raw_prompt": True}
    fields["dpi"] = next((image.dpi for image in request.images if isinstance(image, Page)), None)
    images: Any = () if video else request.images
    return request_body(None, images, Fields(**fields))  # type: ignore[typeddict-item]
