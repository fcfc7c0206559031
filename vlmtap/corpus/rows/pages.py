"""Splits each row whose image is a PDF, or a TIFF of several pages, into one row for each page."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import blake3
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vlmtap.corpus.columns.roles import KEY
from vlmtap.corpus.file_types import DOCUMENT_NAME, IMAGE_NAME, is_pdf_name
from vlmtap.corpus.redaction import redacted_text
from vlmtap.corpus.rows.layout import CorpusLayout, Origin
from vlmtap.corpus.schema import BLOCK_BYTES, BLOCK_ROWS, ROW_SCHEMA, unicode_text
from vlmtap.corpus.skipped import Skipped
from vlmtap.errors import TooLargeError, VlmtapError
from vlmtap.io import locations
from vlmtap.io.documents import Document, page_name, page_range
from vlmtap.io.fetch import MAX_FILE_BYTES, fetch
from vlmtap.io.images import PDF_START, is_pdf

OUTSIDE_PAGES = "page outside --pages"

_THREADS = 8
_DOCUMENT_START = PDF_START + r"|^(II[*+]\x00|MM\x00[*+])"


class _Row(NamedTuple):
    """A row of the result, and the index of the row that it comes from."""

    place: int
    id: str
    blob: dict[str, Any] | None = None
    error: str | None = None
    file: str | None = None


@dataclass(frozen=True)
class _Count:
    """What opening a file showed. It has no `pages` if it is an ordinary image."""

    pages: int = 0
    found: dict[str, Any] = field(default_factory=dict)
    """The fields that each page's blob gains."""
    error: str | None = None


def split_pages(
    rows: pa.Table, layout: CorpusLayout, origin: Origin, skipped: Skipped, ids_only: bool = False
) -> Iterator[pa.Table]:
    """Yield converted rows with their documents split into pages, in the same order."""
    for table, _ in pages_with_indices(rows, layout, origin, skipped, ids_only):
        yield table.select(["id"]) if ids_only else table


def pages_with_indices(
    rows: pa.Table, layout: CorpusLayout, origin: Origin, skipped: Skipped, ids_only: bool = False
) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Like `split_pages`, and also yield the index in `rows` that each row comes from."""
    blobs = _documents(rows, layout) if layout.splits_pages else {}
    if not blobs:
        nothing = [None] * len(rows) if layout.page_fields else []
        yield layout.with_pages(rows, nothing, nothing), np.arange(len(rows))
        return
    block: list[_Row] = []
    size = 0
    for row in _rows(rows["id"].to_pylist(), blobs, layout, origin, skipped, ids_only):
        block.append(row)
        size += len(row.blob.get("data", b"")) if row.blob else 0
        if len(block) == BLOCK_ROWS or size >= BLOCK_BYTES:
            yield _table(rows, block, layout)
            block, size = [], 0
    if block:
        yield _table(rows, block, layout)


def holds_pages(rows: pa.Table, layout: CorpusLayout) -> bool:
    """Whether any of these converted rows is a PDF, a TIFF of several pages, or one page of either."""
    blobs = list(_documents(rows, layout).values())
    return any("page" in blob or _is_pdf(blob) for blob in blobs) or any(_count(blob).pages for blob in blobs)


def _documents(rows: pa.Table, layout: CorpusLayout) -> dict[int, dict[str, Any]]:
    """Return the blobs that may be documents, by row. Only a row's sole image is ever split."""
    if layout.columns.are_videos or layout.columns.embeddings or not len(rows):
        return {}
    images = rows["images"].combine_chunks()
    blobs = images.flatten()
    location, data = blobs.field("location"), blobs.field("data")
    tests = [
        pc.match_substring_regex(location, DOCUMENT_NAME),
        pc.and_(pc.match_substring_regex(data, _DOCUMENT_START), blobs.field("dtype").is_null()),
        blobs.field("page").is_valid(),
        pc.match_substring_regex(blobs.field("member"), DOCUMENT_NAME),
    ]
    if layout.settings.pages is not None:  # Such as a URL that ends in a number.
        unnamed = pc.invert(pc.match_substring_regex(location, IMAGE_NAME))
        tests.append(pc.and_(unnamed, blobs.field("offset").is_null()))
    chosen = np.flatnonzero(np.any([test.fill_null(False).to_numpy(False) for test in tests], axis=0))
    if not len(chosen):
        return {}
    owners = pc.list_parent_indices(images).to_numpy()[chosen]
    alone = pc.list_value_length(images).fill_null(0).to_numpy()[owners] == 1
    return {
        int(owner): {name: value for name, value in blob.items() if value is not None}
        for owner, blob in zip(owners[alone], blobs.take(chosen[alone]).to_pylist(), strict=True)
    }


def _rows(
    ids: list[str],
    blobs: dict[int, dict[str, Any]],
    layout: CorpusLayout,
    origin: Origin,
    skipped: Skipped,
    ids_only: bool,
) -> Iterator[_Row]:
    wanted, counts = page_range(layout.settings.pages), _count_all(blobs)
    for index, row_id in enumerate(ids):
        blob, count = blobs.get(index), counts.get(index, _Count())
        if blob is None or not (count.pages or count.error or "page" in blob):
            yield _Row(index, row_id)
            continue
        file = _file_name(row_id, blob, layout, origin)
        if count.error:
            yield _Row(index, row_id, None, count.error, file)
            continue
        every = [blob["page"]] if "page" in blob else range(1, count.pages + 1)
        numbers = [number for number in every if number in wanted or number < 1]
        if len(numbers) < len(every):
            skipped.rows[OUTSIDE_PAGES] += len(every) - len(numbers)
        if "page" in blob:
            yield from (_Row(index, row_id, blob, None, file) for _ in numbers)
        elif "data" in blob and not ids_only:
            yield from _cut_rows(_Row(index, row_id, blob | count.found, None, file), numbers)
        else:
            shared = {} if ids_only else blob | count.found
            yield from (_Row(index, page_name(row_id, n), shared | {"page": n}, None, file) for n in numbers)


def _cut_rows(whole: _Row, numbers: list[int]) -> Iterator[_Row]:
    """Give each page a file of its own, since a row that holds its data would repeat the whole document."""
    assert whole.blob is not None
    with closing(Document(whole.blob["data"])) as document:
        for number in numbers:
            row = whole._replace(id=page_name(whole.id, number), blob=whole.blob | {"page": number})
            try:
                single = document.cut(number) if document.pages > 1 else None
            except VlmtapError as error:
                yield row._replace(blob={"page": number}, error=str(error))
            else:
                yield (
                    row._replace(blob=(row.blob or {}) | {"data": single, "is_cut": True}) if single else row
                )


def _count_all(blobs: dict[int, dict[str, Any]]) -> dict[int, _Count]:
    """Open each distinct file once. A row that names its page needs no count."""
    keys = {
        index: (blob["location"], blob.get("offset")) if "location" in blob else index
        for index, blob in blobs.items()
        if "page" not in blob
    }
    files = {key: blobs[index] for index, key in keys.items()}
    with ThreadPoolExecutor(_THREADS) as threads:
        is_remote = any(b"://" in blob.get("location", b"") for blob in files.values())
        counts = dict(zip(files, (threads.map if is_remote else map)(_count, files.values()), strict=True))
    return {index: counts[key] for index, key in keys.items()}


def _count(blob: dict[str, Any]) -> _Count:
    try:
        source, found = _source(blob)
        with closing(Document(source)) as document:
            if document.is_pdf or document.pages > 1:
                if found.get("file_size", 0) > MAX_FILE_BYTES:
                    raise TooLargeError(f"the file is larger than {MAX_FILE_BYTES:,} bytes; split it")
                return _Count(document.pages, found)
    except VlmtapError as error:
        # Anything else stays one row, which the engine either reads as one image or fails with the cause.
        if _is_pdf(blob) or isinstance(error, TooLargeError):
            return _Count(error=unicode_text(redacted_text(str(error))))
    return _Count()


def _source(blob: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return a file's content or an open file, and the blob's fields that identify this version of it."""
    location = os.fsdecode(blob.get("location", b""))
    if "data" in blob or locations.is_url(location):
        data = fetch(blob)
        name = "file_digest" if "data" in blob else "version"
        return data, {name: blake3.blake3(data).hexdigest(), "file_size": len(data)}
    if "offset" in blob:
        return fetch(blob), {}
    is_listed = "file_size" in blob and "version" in blob
    info = locations.FileInfo(blob["file_size"], blob["version"]) if is_listed else locations.stat(location)
    found = {"file_size": info.size, "version": info.version} if info else {}
    # PDFium reads while it holds its lock, and takes a failed read for damage, so it gets no remote file.
    if locations.is_remote(location) and not location.lower().endswith((".tif", ".tiff")):
        return fetch(blob), found
    return locations.open_file(location), found


def _is_pdf(blob: dict[str, Any]) -> bool:
    if "data" in blob:
        return is_pdf(blob["data"])
    return is_pdf_name(os.fsdecode(blob.get("member") or blob["location"]))


def _file_name(row_id: str, blob: dict[str, Any], layout: CorpusLayout, origin: Origin) -> str:
    """The document's path within its folder or archive, or its URL. Bytes in a cell go by their row's id."""
    if "member" in blob:
        return unicode_text(os.fsdecode(blob["member"]))
    if layout.columns.id == KEY or "location" not in blob:
        return row_id
    path = os.fsdecode(blob["location"]).removeprefix(f"{layout.root(origin)}/")
    return unicode_text(redacted_text(path))


def _table(rows: pa.Table, block: list[_Row], layout: CorpusLayout) -> tuple[pa.Table, np.ndarray]:
    indices = np.array([row.place for row in block])
    is_new = np.array([bool(row.blob or row.error) for row in block])
    kept = rows.select(["images", "error"]).take(pa.array(indices, mask=is_new))
    new = [
        {"images": None if row.error else [row.blob], "error": row.error}
        for row in block
        if row.blob or row.error
    ]
    order = np.where(is_new, len(block) + np.cumsum(is_new) - 1, np.arange(len(block)))
    changed = pa.concat_tables([kept, pa.Table.from_pylist(new, kept.schema)]).take(order)
    changed = changed.append_column(ROW_SCHEMA.field("id"), pa.array([row.id for row in block], pa.string()))
    others = rows.drop_columns(changed.column_names).take(indices)
    columns = [(changed if name in changed.column_names else others)[name] for name in rows.column_names]
    files, pages = [row.file for row in block], [(row.blob or {}).get("page") for row in block]
    return layout.with_pages(pa.Table.from_arrays(columns, schema=rows.schema), files, pages), indices
