"""A client of the HTTP service. It needs neither Ray nor vLLM."""

import asyncio
import json
import os
import random
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Self, Unpack

import httpx
import numpy as np
import PIL.Image
import pybase64
import torch

from vlmtap.errors import BadRequestError, UnavailableError, UsageError, VlmtapError
from vlmtap.io.documents import Document, page_name
from vlmtap.io.images import array_to_picture, to_file
from vlmtap.taps.edits import named_tensors
from vlmtap.types import wire
from vlmtap.types.keywords import RowKeywords
from vlmtap.types.messages import image_in, video_in
from vlmtap.types.record import Record
from vlmtap.types.request import Embeddings, Page, Video
from vlmtap.types.request_builder import as_page

GivenImage = str | os.PathLike[str] | bytes | PIL.Image.Image | np.ndarray | Embeddings

_FOR_THE_SERVICE = ("http://", "https://", "data:")
_OVERLOADED = (429, 503)


class Fields(RowKeywords, total=False):
    """The fields of `POST /v1/features`. None means the default."""

    video: "GivenImage | Sequence[GivenImage] | None"
    start: float | None
    end: float | None
    page: int | None
    messages: Sequence[Mapping[str, Any]] | None
    prompt_token_ids: Sequence[int] | None
    taps: str | Sequence[str] | None
    id: str | None


class Client:
    """`Client(url).extract(image="cat.jpg", taps=["final:last"])` returns a `Record`.

    `api_key` defaults to VLMTAP_API_KEY. `timeout` is the seconds to wait for an answer, and
    `retry_for` the seconds to keep trying while the service is overloaded.
    """

    def __init__(
        self, url: str, *, api_key: str | None = None, timeout: float = 600, retry_for: float = 120
    ) -> None:
        self._retry_for = retry_for
        self._http = httpx.Client(**_connection(url, api_key, timeout))

    def extract(
        self, image: GivenImage | None = None, *, images: Sequence[GivenImage] = (), **fields: Unpack[Fields]
    ) -> Record:
        """Runs one request. An image is a path, a URL for the service, bytes, pixels or `Embeddings`."""
        return _record(self._post(request_body(image, images, fields)))

    def store(
        self,
        name: str,
        image: GivenImage | None = None,
        *,
        images: Sequence[GivenImage] = (),
        **fields: Unpack[Fields],
    ) -> wire.Stored:
        """Have the service write the row, under its `id`, to the store of this name."""
        return _stored(self._post(request_body(image, images, fields) | {"store": name}))

    def _post(self, body: dict[str, Any]) -> httpx.Response:
        deadline = time.monotonic() + self._retry_for
        while True:
            try:
                response = self._http.post("/v1/features", json=body)
            except httpx.TransportError as error:
                raise _unreachable(self._http.base_url, error) from error
            if (delay := _retry_delay(response, deadline)) is None:
                return response
            time.sleep(delay)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """`Client` for asyncio. Requests that are awaited together share the engine's batch."""

    def __init__(
        self, url: str, *, api_key: str | None = None, timeout: float = 600, retry_for: float = 120
    ) -> None:
        self._retry_for = retry_for
        self._http = httpx.AsyncClient(**_connection(url, api_key, timeout))

    async def extract(
        self, image: GivenImage | None = None, *, images: Sequence[GivenImage] = (), **fields: Unpack[Fields]
    ) -> Record:
        body = await asyncio.to_thread(request_body, image, images, fields)
        return await asyncio.to_thread(_record, await self._post(body))

    async def store(
        self,
        name: str,
        image: GivenImage | None = None,
        *,
        images: Sequence[GivenImage] = (),
        **fields: Unpack[Fields],
    ) -> wire.Stored:
        body = await asyncio.to_thread(request_body, image, images, fields)
        return _stored(await self._post(body | {"store": name}))

    async def _post(self, body: dict[str, Any]) -> httpx.Response:
        deadline = time.monotonic() + self._retry_for
        while True:
            try:
                response = await self._http.post("/v1/features", json=body)
            except httpx.TransportError as error:
                raise _unreachable(self._http.base_url, error) from error
            if (delay := _retry_delay(response, deadline)) is None:
                return response
            await asyncio.sleep(delay)

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def request_headers(url: str, api_key: str | None) -> dict[str, str]:
    """Check a service's URL, and return the headers of every request to it."""
    if not url.startswith(("http://", "https://")):
        raise UsageError(f"{url!r} is not the URL of a service; write it as http://127.0.0.1:8000")
    headers = {"Accept": wire.SAFETENSORS}
    if api_key := api_key or os.environ.get("VLMTAP_API_KEY"):
        headers["Authorization"] = f"Bearer {api_key}"
    return headers


def _connection(url: str, api_key: str | None, timeout: float) -> dict[str, Any]:
    return {
        "base_url": url,
        "headers": request_headers(url, api_key),
        "timeout": httpx.Timeout(timeout, connect=min(timeout, 10), pool=None),
        "limits": httpx.Limits(max_connections=512),
    }


def listed_images(image: GivenImage | None, images: Sequence[GivenImage]) -> Sequence[GivenImage]:
    if isinstance(images, str | bytes | os.PathLike | PIL.Image.Image) or (image is not None and len(images)):
        raise UsageError("give one image as image=, or a list as images=")
    return images if image is None else [image]


def request_body(image: GivenImage | None, images: Sequence[GivenImage], fields: Fields) -> dict[str, Any]:
    body: dict[str, Any] = {name: value for name, value in fields.items() if value is not None}
    if "tensors" in body:  # With no edits of its own, a request may mean them for the service's.
        edits = body.get("edits")
        tensors = named_tensors([edits] if isinstance(edits, str) else edits, body["tensors"])
        body["tensors"] = {name: wire.encode_tensor(torch.from_numpy(rows)) for name, rows in tensors.items()}
    if "video" in body:
        body["video"] = Video(body["video"]).mapped(_encode_image).source
    if "messages" in body:
        body["messages"] = _with_images_encoded(body["messages"])
    page = body["page"] if type(body.get("page")) is int else None  # The service explains a wrong one.
    return body | {"images": [_encode_image(as_page(one, page)) for one in listed_images(image, images)]}


def _with_images_encoded(value: Any) -> Any:
    """Encodes the images in messages. An `image_url` part is left alone, so it never reads a local file."""
    match value:
        case list() | tuple():
            return [_with_images_encoded(item) for item in value]
        case {"content": content}:
            return {**value, "content": _with_images_encoded(content)}
        case {"type": "image"} if "image_url" not in value and (image := image_in(value)) is not None:
            return {"type": "image", "image": _encode_image(image)}
        case {"type": "video"} if "video_url" not in value and (video := video_in(value)) is not None:
            return {"type": "video", "video": Video(video).mapped(_encode_image).source}
    return value


def _encode_image(image: GivenImage | Page) -> str | dict[str, Any]:
    if isinstance(image := as_page(image), Page):
        return _encode_page(image)
    if isinstance(image, Embeddings):
        return wire.encode_tensor(image.values) | {"stage": image.stage, "grid": image.grid}
    if isinstance(image, str) and image.startswith(_FOR_THE_SERVICE):
        return image
    return pybase64.b64encode_as_string(_file_bytes(image))


def _encode_page(page: Page) -> str:
    """Send a page without the rest of its file, unless that would change its picture."""
    if page.number is None:
        return str(_encode_image(page.source))
    source, number = page.source, 1 if page.is_cut else page.number
    if not (page.is_cut or (isinstance(source, str) and source.startswith(_FOR_THE_SERVICE))):
        if not isinstance(source, bytes) and not os.path.isfile(source):
            raise BadRequestError(f"cannot read the file {str(source)[:200]!r}: there is no such file")
        with closing(Document(source if isinstance(source, bytes) else Path(source))) as document:
            if single := document.cut(number):
                source, number = single, 1
    return page_name(str(_encode_image(source)), number)


def _file_bytes(image: object) -> bytes:
    if isinstance(image, bytes):
        return image
    if isinstance(image, str | os.PathLike):
        try:
            return Path(image).read_bytes()
        except OSError as error:
            raise BadRequestError(f"cannot read the file {str(image)[:200]!r}: {error.strerror}") from None
    if isinstance(image, np.ndarray):
        image = array_to_picture(image)
    if not isinstance(image, PIL.Image.Image):
        kind = type(image).__name__
        raise UsageError(f"an image is a path, bytes, a PIL image, a NumPy array or Embeddings, not {kind}")
    return to_file(image)


def _retry_delay(response: httpx.Response, deadline: float) -> float | None:
    if response.status_code not in _OVERLOADED:
        return None
    advice = response.headers.get("retry-after", "")
    # Jitter keeps clients that were refused together from coming back together.
    delay = (int(advice) if advice.isdecimal() else 1) * random.uniform(1, 2)
    return delay if time.monotonic() + delay < deadline else None


def _record(response: httpx.Response) -> Record:
    _expect(response, 200, wire.SAFETENSORS)
    return wire.record_from_safetensors(response.content)


def _stored(response: httpx.Response) -> wire.Stored:
    _expect(response, 201, wire.JSON)
    return wire.from_fields(wire.Stored, response.json())


def _expect(response: httpx.Response, status: int, media_type: str) -> None:
    if (response.status_code, response.headers.get("content-type")) == (status, media_type):
        return
    kind = UnavailableError if response.status_code in _OVERLOADED else VlmtapError
    raise error_in_reply(response.content) or kind(
        f"{response.url} answered {response.status_code}: {' '.join(response.text[:200].split())}"
    )


def error_in_reply(content: bytes) -> VlmtapError | None:
    """Return the error that the service describes, or None if the reply is another's, such as a proxy's."""
    try:
        reply = json.loads(content)["error"]
        return {kind.__name__: kind for kind in wire.ERROR_STATUS}[reply["type"]](reply["message"])
    except (ValueError, KeyError, TypeError):
        return None


def _unreachable(url: httpx.URL, error: httpx.TransportError) -> UnavailableError:
    return UnavailableError(
        f"no answer from {url} ({str(error) or type(error).__name__}); is `vlmtap serve` running?"
    )
