"""Embeds a query through a running HTTP service, after checking that it runs the store's model."""

import os
from typing import Any, cast

import httpx

from vlmtap.client import Client
from vlmtap.errors import UnavailableError, UsageError
from vlmtap.store import Manifest
from vlmtap.tools.search.identity import difference, head_difference
from vlmtap.types.identity import ModelFiles
from vlmtap.types.record import Record
from vlmtap.types.request import ImageSlot, Message, Prefill, Request


def ask_service(url: str, store: Manifest, request: Request) -> Record:
    with Client(url) as client:
        identity, model_files, heads = _identity(url)
        found = difference(store.settings, identity, store.model_files, model_files)
        if found := found or head_difference(store.settings, request.taps[0], heads):
            raise UsageError(f"{url} runs with {found}; start it to match, or drop --url")
        prompt: dict[str, Any] = {"prompt": request.prompt, "raw_prompt": True}
        if isinstance(request.prompt, tuple):
            prompt = {
                "messages": [_message(turn) for turn in request.prompt if not isinstance(turn, Prefill)]
            }
            prompt["prefill"] = store.settings.get("prefill")
        # Send the edits even if there are none, or the service would apply its default ones.
        edit_settings: dict[str, Any] = {
            "edits": request.edit_settings.edits,
            "tensors": request.edit_settings.tensors,
        }
        files = cast(tuple[bytes, ...], request.images)
        return client.extract(
            images=files,
            id=request.id,
            taps=request.taps,
            **prompt,
            **edit_settings,
            **request.sampling.model_dump(),
        )


def _identity(url: str) -> tuple[dict[str, Any], ModelFiles | None, dict[str, str]]:
    key = os.environ.get("VLMTAP_API_KEY")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        response = httpx.get(f"{url.rstrip('/')}/v1/taps", headers=headers, timeout=30)
    except httpx.TransportError as error:
        raise UnavailableError(f"no answer from {url} ({error}); is `vlmtap serve` running?") from error
    if response.status_code == 401:
        raise UsageError(f"{url} refused the API key; set VLMTAP_API_KEY to the service's")
    try:
        description = response.json()
        heads = dict(description.get("head_digests", {}))
        return dict(description["identity"]), description.get("model_files"), heads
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
