"""From a corpus's rows to requests: fetch, decode, and put each row's text around its images."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from vlmtap.corpus.fetch import fetch
from vlmtap.corpus.schema import Blob, unicode_text
from vlmtap.errors import VlmtapError
from vlmtap.images import array_to_rgb, decode_image, pixel_count
from vlmtap.jobs.digests import row_digest
from vlmtap.messages import build_prompt
from vlmtap.record import Failure
from vlmtap.request import Image, Prompt, Request
from vlmtap.settings import Editing, Prompting, Sampling

PIXEL_BUDGET = 256 << 20
"""Bytes of pixels that one batch decodes. Images past that stay files, which the engine decodes."""

_UNEDITED = Editing()
_FETCH_THREADS = 32
_DECODE_THREADS = 4


@dataclass
class _Fetched:
    row: dict[str, Any]
    images: list[Image] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    pixel_bytes: int = 0
    """What the images that are still files would take, decoded."""


def load_rows(
    batch: pa.Table,
    prompting: Prompting,
    sampling: Sampling,
    taps: tuple[str, ...],
    editing: Editing = _UNEDITED,
) -> tuple[list[Request], list[Failure]]:
    """Each row of `Corpus.dataset()` becomes either a request or a failure, in the batch's order."""

    def finish(item: _Fetched | Failure, decode: bool) -> Request | Failure:
        if isinstance(item, Failure):
            return item
        row = item.row
        try:
            prompt = _prompt(row, prompting, len(item.images))
        except ValueError as error:
            return _failure(row, "read", error)
        try:
            images = [decode_image(x) if decode and isinstance(x, bytes) else x for x in item.images]
        except VlmtapError as error:
            return _failure(row, "decode", error)
        digest = row_digest(row, item.sizes)
        return Request(
            row["id"], prompt, tuple(images), taps, sampling, row.get("meta") or {}, digest, editing
        )

    with ThreadPoolExecutor(_FETCH_THREADS) as fetchers, ThreadPoolExecutor(_DECODE_THREADS) as decoders:
        room, futures = PIXEL_BUDGET, []
        for item in fetchers.map(_fetch_row, batch.to_pylist()):
            size = item.pixel_bytes if isinstance(item, _Fetched) else 0
            futures.append(decoders.submit(finish, item, size <= room))
            room -= size if size <= room else 0
    results = [future.result() for future in futures]
    return [x for x in results if isinstance(x, Request)], [x for x in results if isinstance(x, Failure)]


def _fetch_row(row: dict[str, Any]) -> _Fetched | Failure:
    if row["error"] is not None:
        return Failure(row["id"], "read", row["error"])
    fetched = _Fetched(row)
    for fields in row["images"]:
        blob: Any = {name: value for name, value in fields.items() if value is not None}
        try:
            data = fetch(blob)
        except (VlmtapError, ValueError) as error:
            return _failure(row, "read", error)
        fetched.sizes.append(len(data))
        try:
            _add(fetched, blob, data)
        except (VlmtapError, ValueError, TypeError) as error:
            return _failure(row, "decode", error)
    return fetched


def _add(fetched: _Fetched, blob: Blob, data: bytes) -> None:
    if "embeddings" in blob:
        from vlmtap.corpus.embeddings import load_embeddings  # torch takes seconds to import

        fetched.images += load_embeddings(blob, data)
    elif "dtype" in blob:
        fetched.images.append(array_to_rgb(np.frombuffer(data, blob["dtype"]).reshape(blob["shape"])))
    else:
        fetched.pixel_bytes += 3 * pixel_count(data)
        fetched.images.append(data)


def _prompt(row: dict[str, Any], prompting: Prompting, image_count: int) -> Prompt:
    if row["prompt"] is not None:
        prompting = prompting.model_copy(update={"prompt": row["prompt"]})
    return build_prompt(
        prompting, image_count, row["answer"], row["messages"] and json.loads(row["messages"])
    )


def _failure(row: dict[str, Any], stage: str, error: Exception) -> Failure:
    return Failure(row["id"], stage, unicode_text(str(error)))
