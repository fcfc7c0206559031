"""Embeds queries through a running HTTP service, after checking that it runs the store's model."""

import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import httpx

from vlmtap.client import Client
from vlmtap.errors import BadRequestError, UnavailableError, UsageError
from vlmtap.store import Manifest
from vlmtap.tools.search.embedder import run_together
from vlmtap.tools.search.identity import difference, head_difference
from vlmtap.types.engine_info import ImageView
from vlmtap.types.identity import ModelFiles
from vlmtap.types.record import Record
from vlmtap.types.request import ImageSlot, Message, Page, Prefill, Request


class ServiceEmbedder:
    """An `Embedder` that asks the service at `url`. It refuses one whose model is not the store's."""

    def __init__(self, url: str, store: Manifest, tap: str) -> None:
        self._url, self._prefill = url, store.settings.get("prefill")
        Client(url).close()  # This refuses an address that is not a URL.
        identity, model_files, heads, clamped = _identity(url)
        found = difference(store.settings, identity, store.model_files, model_files)
        if found := found or head_difference(store.settings, tap, heads, clamped):
            raise UsageError(f"{url} runs with {found}; start it to match, or drop --url")

    def extract(self, requests: Iterable[Request], names: Sequence[str]) -> list[Record]:
        with Client(self._url) as client:
            return run_together(partial(self._ask, client), requests, names)

    def image_view(self) -> ImageView:
        response = _get(self._url, "/v1/image-view")
        if response.status_code != 200:
            raise BadRequestError(f"{response.url} answered {response.status_code}: {response.text[:200]}")
        return ImageView(response.json()["tile"], response.json()["fit"])

    def close(self) -> None:
        """The service keeps its model."""

    def _ask(self, client: Client, request: Request) -> Record:
        prompt: dict[str, Any] = {"prompt": request.prompt, "raw_prompt": True}
        if isinstance(request.prompt, tuple):
            turns = [_message(turn) for turn in request.prompt if not isinstance(turn, Prefill)]
            prompt = {"messages": turns, "prefill": self._prefill}
        # Send the edits even if there are none, or the service would apply its default ones.
        edit_settings: dict[str, Any] = {
            "edits": request.edit_settings.edits,
            "tensors": request.edit_settings.tensors,
        }
        files: list[Any] = list(request.images)
        return client.extract(
            images=files,
            dpi=next((file.dpi for file in files if isinstance(file, Page)), None),
            id=request.id,
            taps=request.taps,
            **prompt,
            **edit_settings,
            **request.sampling.model_dump(),
        )


def _get(url: str, route: str) -> httpx.Response:
    key = os.environ.get("VLMTAP_API_KEY")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        response = httpx.get(url.rstrip("/") + route, headers=headers, timeout=30)
    except httpx.TransportError as error:
        raise UnavailableError(f"no answer from {url} ({error}); is `vlmtap serve` running?") from error
    if response.status_code == 401:
        raise UsageError(f"{url} refused the API key; set VLMTAP_API_KEY to the service's")
    return response


def _identity(url: str) -> tuple[dict[str, Any], ModelFiles | None, dict[str, str], dict[str, str]]:
    response = _get(url, "/v1/taps")
    try:
        description = response.json()
        heads, clamped = (dict(description.get(name, {})) for name in ("head_digests", "clamp_digests"))
        return dict(description["identity"]), description.get("model_files"), heads, clamped
    except (ValueError, KeyError, TypeError):
        raise UsageError(
            f"{url} does not say which model settings it runs (status {response.status_code}); "
            "check the address, or drop --url"
        ) from None


def _message(turn: Message) -> dict[str, Any]:
    parts = [
        {"type": "image"} if isinstance(part, ImageSlot) else {"type": "text", "text": part}
        for part in turn.content
    ]
    return {"role": turn.role, "content": parts}
