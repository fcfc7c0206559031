"""Detects from a corpus's first rows whether it holds documents, whose pages `meta` must have room for."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import pyarrow as pa

from vlmtap.corpus.columns.blobs import image_blobs
from vlmtap.corpus.columns.roles import plain_name
from vlmtap.corpus.columns.value_kinds import holds_pdf
from vlmtap.corpus.file_types import is_pdf_name, may_have_pages
from vlmtap.corpus.readers.sample import HEAD_ROWS, CorpusSample
from vlmtap.corpus.rows.layout import CorpusLayout, Origin
from vlmtap.corpus.rows.pages import holds_pages, split_pages
from vlmtap.corpus.schema import ROW_SCHEMA, BlobValue
from vlmtap.corpus.skipped import Skipped
from vlmtap.errors import UsageError

_PAGE_COLUMNS = {"page", "pageno", "pagenum", "pagenumber", "pageindex", "pageidx", "pageid"}
_NO_FILE = Origin("", "")


def with_pages(
    layout: CorpusLayout, head: pa.Table, files: Sequence[Any], origin: Origin = _NO_FILE
) -> tuple[CorpusLayout, pa.Table]:
    """Return the layout and the first rows, with any documents split into pages.

    `files` are the images among the sample that may be documents.
    """
    settings, columns = layout.settings, layout.columns
    asked = settings.dpi is not None or settings.pages is not None
    if columns.are_videos or columns.embeddings:
        if asked:
            raise UsageError("--dpi and --pages apply to PDFs and TIFFs; drop them")
        return layout, head
    likeliest = sorted(files, key=lambda file: not _is_pdf(file))[:HEAD_ROWS]
    others = []
    for file in likeliest:
        with suppress(ValueError):  # Its row fails with the cause.
            others.append({"images": image_blobs(file, layout.root(origin))})
    if not (
        asked or holds_pages(head, layout) or holds_pages(pa.Table.from_pylist(others, ROW_SCHEMA), layout)
    ):
        return layout, head
    _check_page_column(layout, head)
    layout = layout.for_documents()
    # Each file has to be opened, so only as many are as it takes to fill the head.
    tables = [layout.with_pages(head[:0], [], [])]
    for row in range(min(len(head), HEAD_ROWS)):
        tables += islice(split_pages(head.slice(row, 1), layout, origin, Skipped()), 1)
        if sum(map(len, tables)) >= HEAD_ROWS:
            break
    return layout, pa.concat_tables(tables)[:HEAD_ROWS]


def sampled_files(layout: CorpusLayout, sample: CorpusSample) -> list[Any]:
    """Return the sample's images that may be documents, going by their names."""
    return [
        value
        for name in layout.columns.images
        for value in sample.values[name]
        if (isinstance(value, str) and may_have_pages(value.strip()))
        or (isinstance(value, BlobValue) and "member" in value.blob)
        or (isinstance(value, bytes | dict) and holds_pdf(value))
    ]


def _is_pdf(file: Any) -> bool:
    if isinstance(file, BlobValue):
        return is_pdf_name(file.blob["member"].decode(errors="replace"))
    return holds_pdf(file)


def _check_page_column(layout: CorpusLayout, head: pa.Table) -> None:
    """Refuse to read every page of a file if its row seems to mean one. That may count from 0 or from 1."""
    columns = layout.columns
    names = [name for name in columns.own if plain_name(name) in _PAGE_COLUMNS and name not in columns.read]
    is_named = any(blob["page"] for blobs in head["images"].to_pylist() for blob in blobs or ())
    if names and columns.by_path and layout.settings.pages is None and not is_named:
        file = layout.settings.image_template or f"{{{columns.images[0]}}}"
        raise UsageError(
            f"the column {names[0]!r} may name each row's page; if it counts from 1, use it with "
            f"--image-template '{file}#page={{{names[0]}}}', or read every page with --pages 1.."
        )
