"""Fetches and hashes a PDF or a TIFF once for all of its pages, and renders one of them."""

import os
import threading
import time
import weakref
from collections.abc import Hashable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import blake3
import cachetools
import PIL.Image

from vlmtap.errors import failing_at
from vlmtap.io.documents import Document, kept_open
from vlmtap.io.fetch import fetch
from vlmtap.io.locations import is_url, stat
from vlmtap.types.request import ImageFile, Page

_CACHE_BYTES = 512 << 20
_MOST_FILES = 128
_URL_SECONDS = 60
"""How long a download is reused if nothing tells whether the URL's content has changed."""


@dataclass(frozen=True)
class FetchedDocument:
    """A document in memory, with the hash of its content."""

    source: bytes | Path
    size: int
    digest: str

    def page(self, page: Any) -> Page:
        """Return a `Page` of this document, with the fetched file as its source."""
        return replace(page, source=self.source, file_digest=self.digest)


class DocumentCache:
    """The documents that were used last. Threads that ask for the same one wait for a single fetch.

    With `shared`, each is an anonymous file that other processes can open by its path, for as long as its
    `FetchedDocument` is referenced.
    """

    def __init__(self, shared: bool = False) -> None:
        self._shared = shared
        recent: Any = cachetools.LRUCache(
            _CACHE_BYTES, lambda one: max(one.size, _CACHE_BYTES // _MOST_FILES)
        )
        self._fetch_once = cachetools.cached(recent, key=_key, condition=threading.Condition())(self._fetch)

    def get(self, file: ImageFile) -> FetchedDocument:
        return self._fetch_once(file.blob)

    def _fetch(self, blob: Mapping[str, Any]) -> FetchedDocument:
        data = fetch(blob)
        digest = blake3.blake3(data).hexdigest()
        if not self._shared:
            return FetchedDocument(data, len(data), digest)
        descriptor = os.memfd_create("vlmtap-document")
        document = FetchedDocument(Path(f"/proc/{os.getpid()}/fd/{descriptor}"), len(data), digest)
        weakref.finalize(document, os.close, descriptor)
        with open(descriptor, "wb", closefd=False) as file:
            file.write(data)
        return document


def _key(blob: Mapping[str, Any]) -> Hashable:
    location = os.fsdecode(blob["location"])
    version = blob.get("version") or (
        time.monotonic() // _URL_SECONDS if is_url(location) else stat(location)
    )
    return location, blob.get("offset"), blob.get("file_size"), version


def draw_page(page: Page, side: int | None, white_level: int | None) -> PIL.Image.Image:
    """Render a fetched page. Unless it has a dpi, a PDF's page gets a shorter side of `side` pixels."""
    options = page.dpi, side, white_level, page.max_pixels
    with failing_at("decode"):
        if page.is_cut:
            with closing(Document(page.source)) as document:
                return document.render(1, *options)
        with kept_open(page.source, page.file_digest) as document:
            return document.render(page.number, *options)


def cut_page(page: Page) -> Page:
    """Return a fetched page without the rest of its file, for sending it to another process."""
    if page.is_cut or page.number is None:
        return page
    with failing_at("decode"), kept_open(page.source, page.file_digest) as document:
        single = document.cut(page.number)
    return page if single is None else replace(page, source=single, is_cut=True)
