"""From an image or a text to the request that the store's own job would have made of it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from vlmtap.corpus.schema import ROW_SCHEMA, unicode_text
from vlmtap.embedding import as_query, is_embedding
from vlmtap.errors import BadRequestError, UsageError
from vlmtap.images import decode_image
from vlmtap.jobs.rows import draft_rows
from vlmtap.record import Column
from vlmtap.request import Request
from vlmtap.search.identity import store_editing
from vlmtap.settings import Prompting, Sampling, take_settings
from vlmtap.taps import parse_tap


def query_request(
    settings: dict[str, Any],
    column: Column,
    image: Path | None,
    text: str | None,
    tensors: Mapping[str, Any] | None = None,
) -> Request:
    """`settings` are the store's. A text takes the place of the store's prompt."""
    tap = parse_tap(as_query(column.tap))
    selections = (*tap.selections, *tap.queries)
    if "answer" in selections:
        raise UsageError(f"{column.tap} pools a supplied answer, which a query lacks; search another column")
    if image is None and ("image" in selections or not column.per_token):
        raise UsageError(
            f"{column.tap} pools an image's rows, which a text lacks; give --image, "
            "or search a tap such as final:last"
        )
    if text is None and column.per_token and not is_embedding(column.tap) and _had_own_prompts(settings):
        raise UsageError("the store's rows had their own prompts; give the one for this image with --text")
    row = {
        "id": "query",
        "images": [] if image is None else [{"data": _read(image)}],
        "prompt": text and unicode_text(text),
    }
    requests, failures = draft_rows(
        pa.Table.from_pylist([row], ROW_SCHEMA),
        take_settings(Prompting, settings),
        take_settings(Sampling, settings),
        (f"{column.name}={as_query(column.tap)}",),
        store_editing(settings, tensors or {}),
    )
    if failures:
        raise UsageError(f"cannot search for {image or 'this text'}: {failures[0].cause}")
    return requests[0]


def _had_own_prompts(settings: dict[str, Any]) -> bool:
    own = {"prompt_column", "messages_column", "prompt_template"}
    return settings.get("written_by") == "service" or not own.isdisjoint(settings.get("corpus", {}))


def _read(image: Path) -> bytes:
    try:
        decode_image(data := image.read_bytes())  # The engine would refuse it only after loading the model.
    except OSError as error:
        raise UsageError(f"cannot read {image}: {error.strerror}") from None
    except BadRequestError as error:
        raise UsageError(f"cannot search for {image}: {error}") from None
    return data
