"""Parses and validates an HTTP body, which is JSON or a form."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

import pybase64
import pydantic_core
import safetensors.torch
from starlette.datastructures import Headers
from starlette.formparsers import MultiPartException, MultiPartParser

from vlmtap.deployments.threads import in_thread
from vlmtap.errors import BadRequestError, TooLargeError
from vlmtap.types import wire
from vlmtap.types.settings import SettingsT, validate

JSON_FIELDS = ("messages", "prompt_token_ids", "tensors")
"""The fields whose values are JSON when they are sent in a form."""
REPEATED_FIELDS = ("taps", "edits", "stop")

_FORM_CHUNK_BYTES = 1 << 16

_MOST_ITEMS = 50_000
"""The most strings, lists and objects in a body. The longest allowed conversation has half as many."""
_MOST_VALUES = 2_000_000
"""The most values in a body, counting numbers too, which cost far less to parse."""
_MOST_DIGITS = 100

_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


def parse_json(kind: type[SettingsT], body: bytes) -> SettingsT:
    return validate(kind, parse_object(body))


def parse_object(body: bytes) -> dict[str, Any]:
    fields = _load_json(body, "the body")
    if not isinstance(fields, dict):
        raise BadRequestError("the body must be a JSON object; /docs lists its fields")
    return fields


async def parse_form(headers: Headers, body: bytes) -> tuple[dict[str, Any], list[bytes]]:
    """Returns a form's text fields, and the files that were sent as `images`."""

    async def stream() -> AsyncGenerator[bytes]:
        for start in range(0, len(body), _FORM_CHUNK_BYTES):
            yield body[start : start + _FORM_CHUNK_BYTES]
            await asyncio.sleep(0)  # The parser runs on the event loop.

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
            if value == "" and name != "prompt":
                continue  # A browser's form also sends the fields that were left empty.
            if name not in ("tensors", "video") and isinstance(value, str) == (name == "images"):
                raise BadRequestError(
                    f"form field {name!r}: send files, and only files, as `-F images=@FILE`"
                )
            if name in REPEATED_FIELDS:
                fields.setdefault(name, []).append(value)
            elif name in fields:
                raise BadRequestError(f"form field {name!r} is given twice")
            elif not isinstance(value, str) and name == "tensors":
                fields[name] = await in_thread(_load_tensors, await value.read())
            elif not isinstance(value, str) and name == "video":
                fields[name] = pybase64.b64encode_as_string(await value.read())
            elif not isinstance(value, str):
                uploads.append(await value.read())
            elif name in JSON_FIELDS:
                fields[name] = await in_thread(_load_json, value.encode(), name)
            else:
                fields[name] = value
    finally:
        await form.close()
    if fields.get("prompt") == "" and fields.keys() & {"messages", "prompt_token_ids"}:
        del fields["prompt"]
    return fields, uploads


def _load_tensors(file: bytes) -> dict[str, Any]:
    """A safetensors file's tensors, as JSON would give them."""
    unreadable = "form field 'tensors': the file is not safetensors; save it with safetensors' save_file"
    if (header_end := 8 + int.from_bytes(file[:8], "little")) > len(file):
        raise BadRequestError(unreadable)
    check_json_size(file[8:header_end], "the header of tensors")
    try:
        tensors = safetensors.torch.load(file)
    except (
        safetensors.SafetensorError,
        KeyError,
        ValueError,
    ):  # The last two: a dtype or shape that torch lacks.
        raise BadRequestError(unreadable) from None
    # One of another shape is refused as missing, and only if an edit names it.
    usable = {name: tensor for name, tensor in tensors.items() if tensor.ndim in (1, 2) and tensor.numel()}
    return {name: wire.encode_tensor(tensor.float()) for name, tensor in usable.items()}


def _load_json(text: bytes, what: str) -> Any:
    check_json_size(text, what)
    try:
        # Unlike the standard parser, this one bounds nesting and refuses lone surrogates.
        return pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise BadRequestError(f"{what} is not valid JSON: {error}") from None


def check_json_size(text: bytes, what: str) -> None:
    # Without its escapes, every other quote opens a string.
    pieces = text.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * _MOST_ITEMS + 2)
    structure = b"".join(pieces[::2])
    if len(pieces) // 2 + structure.count(b"[") + structure.count(b"{") > _MOST_ITEMS:
        raise TooLargeError(
            f"{what} has more than {_MOST_ITEMS:,} strings, lists and objects; split the request"
        )
    if structure.count(b",") >= _MOST_VALUES:
        raise TooLargeError(f"{what} has more than {_MOST_VALUES:,} values; split the request")
    if b"0" * (_MOST_DIGITS + 1) in structure.translate(_DIGITS_AS_ZEROS):
        raise TooLargeError(f"{what} has a number of more than {_MOST_DIGITS} digits; shorten it")
