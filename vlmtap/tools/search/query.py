"""Builds the request for a query image or text, as the store's own job would have built it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from vlmtap.corpus.answer_use import changes_with_answer
from vlmtap.corpus.schema import ROW_SCHEMA, unicode_text
from vlmtap.errors import BadRequestError, UsageError
from vlmtap.io.documents import has_pages, render_page
from vlmtap.io.images import decode_image
from vlmtap.jobs.rows import rows_to_requests
from vlmtap.taps.parser import Box, parse_tap
from vlmtap.tools.search.identity import store_editing
from vlmtap.tools.search.pictures import Picture
from vlmtap.types.embedding import as_query, is_embedding
from vlmtap.types.record import Column
from vlmtap.types.request import Request
from vlmtap.types.score import is_score
from vlmtap.types.settings import PromptSettings, SamplingSettings, take_settings

_CHECKED_SIDE = 64


def query_request(
    settings: dict[str, Any],
    column: Column,
    image: Path | None,
    text: str | None,
    tensors: Mapping[str, Any] | None = None,
    system: str | None = None,
    answer: str | None = None,
) -> Request:
    """Return the request for a query. `settings` are the store's, and `text` replaces its prompt.

    `system` and `answer` stand for the columns that the store's rows had. An empty string is an empty cell.
    """
    if is_score(column.tap):
        raise UsageError(f"{column.name} holds scores, not vectors; search another column")
    tap = parse_tap(as_query(column.tap))
    selections = (*tap.selections, *tap.queries)
    if "answer" in selections and not answer:
        raise UsageError(f"{column.tap} pools a supplied answer; give the query's with --answer")
    needs_image = any(one == "image" or isinstance(one, Box) for one in selections) or not column.per_token
    if image is None and needs_image:
        raise UsageError(
            f"{column.tap} selects an image's rows, which a text lacks; give --image, "
            "or search a tap such as final:last"
        )
    if text is None and column.per_token and not is_embedding(column.tap) and _had_own_prompts(settings):
        raise UsageError("the store's rows had their own prompts; give the one for this image with --text")
    _check_own_parts(settings, column, system, answer)
    query_tap = f"{column.name}={as_query(_uncompressed(column.tap))}"
    return _request(settings, query_tap, Picture.at(image) if image else None, tensors, text, system, answer)


def document_request(
    settings: dict[str, Any], column: Column, picture: Picture, tensors: Mapping[str, Any] | None
) -> Request:
    """Return the request for a stored row's image, with the store's prompt, whose vectors stay unmerged."""
    return _request(settings, f"{column.name}={_uncompressed(column.tap)}", picture, tensors)


def _uncompressed(tap: str) -> str:
    """Drop `+mergeK` and the compact form. They save space in a store, and would only blur a query."""
    return str(parse_tap(tap).without_storage_ops)


def _request(
    settings: dict[str, Any],
    tap: str,
    picture: Picture | None,
    tensors: Mapping[str, Any] | None,
    text: str | None = None,
    system: str | None = None,
    answer: str | None = None,
) -> Request:
    prompt_settings = take_settings(
        PromptSettings, settings | ({"system": unicode_text(system)} if system else {})
    )
    row = {
        "id": "query",
        "images": [] if picture is None else [_read(picture, settings.get("white_level"))],
        "prompt": text and unicode_text(text),
        "answer": unicode_text(answer) if answer else None,
    }
    requests, failures = rows_to_requests(
        pa.Table.from_pylist([row], ROW_SCHEMA),
        prompt_settings,
        take_settings(SamplingSettings, settings),
        (tap,),
        store_editing(settings, tensors or {}),
        dpi=settings.get("corpus", {}).get("dpi"),
    )
    if failures:
        raise UsageError(f"cannot search for {picture or 'this text'}: {failures[0].cause}")
    return requests[0]


def _had_own_prompts(settings: dict[str, Any]) -> bool:
    own = {"prompt_column", "messages_column", "prompt_template"}
    return settings.get("written_by") == "service" or not own.isdisjoint(settings.get("corpus", {}))


def _check_own_parts(
    settings: dict[str, Any], column: Column, system: str | None, answer: str | None
) -> None:
    """Require a system message or an answer if the store's rows had one, and refuse it otherwise."""
    read = settings.get("corpus", {})
    had_turns = "messages_column" in read or settings.get("written_by") == "service"
    had_answers = "answer_column" in read or ("messages_column" in read and "closing_answer" not in read)
    if system and not (had_turns or "system_column" in read):
        raise UsageError("the store's rows had no system message of their own; drop --system")
    if answer and not (had_answers or settings.get("written_by") == "service"):
        raise UsageError("the store's rows had no answer appended; drop --answer")
    if not column.per_token or is_embedding(column.tap):
        return
    if system is None and "system_column" in read:
        raise UsageError(
            f"the store's rows had their own system messages, from the column {read['system_column']!r}; "
            "give the query's with --system, or --system '' for none"
        )
    if answer is None and had_answers and changes_with_answer(column.tap):
        source = read.get("answer_column") or read["messages_column"]
        raise UsageError(
            f"the store's rows may end in an answer, from the column {source!r}, which {column.tap} sees; "
            "give the query's with --answer, or --answer '' for none"
        )


def _read(picture: Picture, white_level: int | None) -> dict[str, Any]:
    """Return the picture as a corpus's blob. An engine would refuse a bad one only after its slow start."""
    try:
        data = picture.path.read_bytes()
        if picture.page is None and not has_pages(data):
            decode_image(data, white_level)
            return {"data": data}
        render_page(data, picture.page, side=_CHECKED_SIDE, white_level=white_level)
    except OSError as error:
        raise UsageError(f"cannot read {picture.path}: {error.strerror}") from None
    except BadRequestError as error:
        raise UsageError(f"cannot search for {picture}: {error}") from None
    return {"data": data, "page": picture.page or 1}
