"""From an HTTP body to an engine's `Request`."""

import json
import re
from collections.abc import AsyncGenerator, Sequence
from typing import Any

import pydantic_core
from pydantic import ValidationError
from starlette.datastructures import Headers
from starlette.formparsers import MultiPartException, MultiPartParser

from vlmtap import wire
from vlmtap.deployments.ingress.schema import (
    EmbeddingsBody,
    FeaturesBody,
    ImagePart,
    ImageUrlPart,
    MessageBody,
    TextPart,
)
from vlmtap.deployments.service_settings import ServiceSettings
from vlmtap.errors import BadRequestError, TooLargeError
from vlmtap.images import pixel_count
from vlmtap.request import Embeddings, Image, ImageSlot, Message, Prompt, Request, single_turn
from vlmtap.service import EngineInfo
from vlmtap.settings import Sampling, take_settings

DEFAULT_ID = "request"
"""Fixed, because the id seeds sampling: the same body gets the same answer."""

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_REPEATED_FIELDS = ("taps", "stop")
_JSON_FIELDS = ("messages", "prompt_token_ids")

_Source = str | bytes | EmbeddingsBody


def parse_json(body: bytes) -> dict[str, Any]:
    fields = _load_json(body, "the body")
    if not isinstance(fields, dict):
        raise BadRequestError('the body must be a JSON object, such as {"prompt": "Hello"}')
    return fields


async def parse_form(headers: Headers, body: bytes) -> tuple[dict[str, Any], list[bytes]]:
    """The text fields, and the files sent as `images`."""

    async def stream() -> AsyncGenerator[bytes]:
        yield body

    # The parser drops a part that is cut short without a word.
    if not body.rstrip().endswith(b"--"):
        raise BadRequestError("the multipart body is malformed: it has no closing boundary")
    try:
        form = await MultiPartParser(headers, stream(), max_part_size=len(body)).parse()
    except (MultiPartException, ValueError) as error:
        raise BadRequestError(f"the multipart body is malformed: {error}") from None
    fields: dict[str, Any] = {}
    uploads = []
    try:
        for name, value in form.multi_items():
            if isinstance(value, str) == (name == "images"):
                raise BadRequestError(
                    f"form field {name!r}: send files, and only files, as `-F images=@FILE`"
                )
            if not isinstance(value, str):
                uploads.append(await value.read())
            elif name in _REPEATED_FIELDS:
                fields.setdefault(name, []).append(value)
            elif name in fields:
                raise BadRequestError(f"form field {name!r} is given twice")
            else:
                fields[name] = _load_json(value, name) if name in _JSON_FIELDS else value
    finally:
        await form.close()
    return fields, uploads


def build_request(
    fields: dict[str, Any], uploads: Sequence[bytes], info: EngineInfo, settings: ServiceSettings
) -> Request:
    body = _validate(fields)
    taps = info.default_taps if body.taps is None else body.taps
    if len(taps) > settings.max_taps or len(info.catalog.bind(taps)) > settings.max_taps:
        raise TooLargeError(f"the request has more than {settings.max_taps} taps (max_taps); split it")

    sources: list[_Source] = [*body.images, *uploads]
    prompt: Prompt
    if body.messages is not None:
        prompt, sources = _conversation(body.messages, sources)
    else:
        prompt = body.prompt_token_ids or single_turn(body, len(sources))
    if len(sources) > settings.max_images:
        raise TooLargeError(
            f"the request has {len(sources)} images, more than {settings.max_images} (max_images)"
        )

    max_tokens = token_limit(info, settings)
    if len(body.prompt_token_ids or ()) + body.max_new_tokens > max_tokens:
        raise TooLargeError(
            f"the prompt and max_new_tokens come to more than {max_tokens} tokens (max_tokens)"
        )
    images = tuple(_image(source, number) for number, source in enumerate(sources, 1))
    return Request(body.id or DEFAULT_ID, prompt, images, taps, take_settings(Sampling, dict(body)))


def token_limit(info: EngineInfo, settings: ServiceSettings) -> int:
    return min(info.max_tokens, settings.max_tokens or info.max_tokens)


def _load_json(text: str | bytes, what: str) -> Any:
    try:
        # Unlike the standard parser, this one bounds nesting and refuses lone surrogates.
        return pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise BadRequestError(f"{what} is not valid JSON: {error}") from None


def _validate(fields: dict[str, Any]) -> FeaturesBody:
    if unknown := fields.keys() - FeaturesBody.model_fields.keys():
        known = ", ".join(sorted(FeaturesBody.model_fields))
        raise BadRequestError(f"unknown field {json.dumps(min(unknown)[:100])}; use {known}")
    try:
        return FeaturesBody.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        reason = first["msg"].removeprefix("Value error, ")
        raise BadRequestError(" ".join((f"{where}: {reason}" if where else reason).split())) from None


def _conversation(
    messages: list[MessageBody], given: list[_Source]
) -> tuple[tuple[Message, ...], list[_Source]]:
    """The turns, and every image in the order in which it appears."""
    parts = [part for message in messages if isinstance(message.content, list) for part in message.content]
    slots = sum(isinstance(part, ImagePart) for part in parts)
    if slots != len(given):
        raise BadRequestError(
            f'images has {len(given)} entries and messages has {slots} {{"type": "image"}} parts; '
            "put one such part where each image belongs"
        )
    remaining = iter(given)
    sources = [
        part.image_url.url if isinstance(part, ImageUrlPart) else next(remaining)
        for part in parts
        if not isinstance(part, TextPart)
    ]
    return tuple(map(_turn, messages)), sources


def _turn(message: MessageBody) -> Message:
    if isinstance(message.content, str):
        return Message(message.role, (message.content,))
    content = (part.text if isinstance(part, TextPart) else ImageSlot() for part in message.content)
    return Message(message.role, tuple(content))


def _image(source: _Source, number: int) -> Image:
    """Files stay encoded, which keeps them small on the way to the engine. Only the header is read here."""
    try:
        if isinstance(source, EmbeddingsBody):
            values = wire.decode_tensor(list(source.shape), source.dtype, source.data)
            if not values.isfinite().all():
                raise BadRequestError("the embeddings hold NaN or infinity")
            return Embeddings(values, source.stage, source.grid)
        data = source if isinstance(source, bytes) else _file_bytes(source)
        pixel_count(data)
        return data
    except BadRequestError as error:
        raise type(error)(f"image {number}: {error}") from None


def _file_bytes(text: str) -> bytes:
    if prefix := _DATA_URL.match(text):
        return wire.decode_base64(text[prefix.end() :], "the data URL")
    try:
        return wire.decode_base64(text, "it")
    except BadRequestError as error:
        raise BadRequestError(
            f"{error}; the service opens no URL or path, so send the file's bytes as base64 or a data URL"
        ) from None
