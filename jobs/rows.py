"""Turns a corpus's rows into requests, and groups the rows that share an image."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from vlmtap.actors.preprocess.documents import cut_page
from vlmtap.actors.preprocess.files import fetch_media
from vlmtap.corpus.file_types import is_image
from vlmtap.corpus.schema import unicode_text
from vlmtap.errors import VlmtapError
from vlmtap.io.fetch import fetch
from vlmtap.io.images import array_to_image
from vlmtap.types.record import Failure
from vlmtap.types.request import Image, ImageFile, Page, Request, Video
from vlmtap.types.request_builder import make_request
from vlmtap.types.settings import EditSettings, FrameSettings, PromptSettings, SamplingSettings

_UNEDITED = EditSettings()
_DEFAULT_FRAMES = FrameSettings()
_FETCH_THREADS = 32

_TEXT_COLUMNS = ("prompt", "messages", "answer")


def rows_to_requests(
    batch: pa.Table,
    prompt_settings: PromptSettings,
    sampling: SamplingSettings,
    taps: tuple[str, ...],
    edit_settings: EditSettings = _UNEDITED,
    refer: bool = False,
    frame_settings: FrameSettings | None = None,
    dpi: int | None = None,
) -> tuple[list[Request], list[Failure]]:
    """Each row of `Corpus.dataset()` becomes either a request or a failure, in the batch's order.

    Files stay encoded. With `refer`, image and video files are left for the engine's preparers to fetch.
    With `frame_settings`, a row's one file is a video, and several are its frames.
    """

    def build_request(row: dict[str, Any]) -> Request | Failure:
        if row["error"] is not None:
            return Failure(row["id"], "read", row["error"])
        images: list[Image] = []
        stage = "read"
        try:
            for fields in row["images"]:
                blob: Any = {name: value for name, value in fields.items() if value is not None}
                if "page" in blob:
                    images.append(_page(blob, refer))
                elif refer and _is_plain_file(fields):
                    images.append(ImageFile(blob))
                else:
                    data, stage = fetch(blob), "decode"
                    images += _images_in(blob, data)
                    stage = "read"
            if frame_settings and images:
                images = [_video(images, row)]
            return make_request(
                row["id"],
                images,
                _with_prompt(prompt_settings, row["prompt"]),
                frame_settings or _DEFAULT_FRAMES,
                turns=row["messages"] and json.loads(row["messages"]),
                answer=row["answer"],
                start=row["start"],
                end=row["end"],
                dpi=dpi,
                taps=taps,
                sampling=sampling,
                meta=row.get("meta") or {},
                edit_settings=edit_settings,
            )
        except (VlmtapError, ValueError, TypeError) as error:
            return Failure(row["id"], stage, unicode_text(str(error)))

    def needs_fetch(fields: dict[str, Any]) -> bool:
        return fields["data"] is None and not (refer and _is_plain_file(fields))

    with ThreadPoolExecutor(_FETCH_THREADS) as threads:
        pending = [
            threads.submit(build_request, row).result
            if any(map(needs_fetch, row["images"] or ()))
            else partial(build_request, row)
            for row in batch.to_pylist()
        ]
        results = [finish() for finish in pending]
    return [x for x in results if isinstance(x, Request)], [x for x in results if isinstance(x, Failure)]


def _is_plain_file(fields: dict[str, Any]) -> bool:
    return all(fields[name] is None for name in ("data", "embeddings", "dtype"))


def _page(blob: dict[str, Any], refer: bool) -> Page:
    """Without `refer`, the page travels as a file of its own, so that the document is not sent with each."""
    source = blob["data"] if "data" in blob else ImageFile(blob)
    page = Page(source, blob["page"], file_digest=blob.get("file_digest"), is_cut=blob.get("is_cut", False))
    if refer or page.file_digest:
        return page
    fetched = fetch_media(page)
    assert isinstance(fetched, Page)
    return cut_page(fetched)


def _images_in(blob: Any, data: bytes) -> list[Image]:
    if "embeddings" in blob:
        from vlmtap.corpus.rows.embeddings import load_embeddings  # torch takes seconds to import

        return list(load_embeddings(blob, data))
    if "dtype" in blob:
        return [array_to_image(np.frombuffer(data, blob["dtype"]).reshape(blob["shape"]))]
    return [data]


def _video(files: list[Image], row: dict[str, Any]) -> Video:
    if any(isinstance(file, Page) for file in files):
        raise ValueError("a video's frames cannot be pages; read the pages as images")
    first = row["images"][0]
    name = os.fsdecode(first["location"] or b"").lower()
    is_frame = first["dtype"] is not None or (is_image(name) and not name.endswith(".gif"))
    return Video(tuple(files) if is_frame or len(files) > 1 else files[0])


def _with_prompt(settings: PromptSettings, prompt: str | None) -> PromptSettings:
    return settings if prompt is None else settings.model_copy(update={"prompt": prompt})


def group_by_image(rows: pa.Table) -> pa.Table:
    """Puts rows with the same images side by side, so that they can share the engine's caches."""
    if not len(rows) or all(rows[name].null_count == len(rows) for name in _TEXT_COLUMNS):
        return rows
    groups: dict[int, list[int]] = {}
    for index, images in enumerate(rows["images"].to_pylist()):
        key = hash(
            tuple((blob["data"], blob["location"], blob["offset"], blob["page"]) for blob in images or ())
        )
        groups.setdefault(key, []).append(index)
    return rows.take([index for group in groups.values() for index in group])
