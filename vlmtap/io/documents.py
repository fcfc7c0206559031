"""Documents, which are PDFs and TIFFs of several pages: names their pages, and turns one into a picture."""

import atexit
import io
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import IO

from PIL import Image, TiffImagePlugin

from vlmtap.errors import BadRequestError, TooLargeError, UsageError
from vlmtap.io.fetch import fetch
from vlmtap.io.images import decode_picture, frame_to_file, frame_to_picture, is_pdf, pixel_count
from vlmtap.io.locations import absolute, open_file
from vlmtap.io.pdf import Pdf
from vlmtap.io.tiff import is_tiff, page_frames

MAX_PAGES = 10_000

# pandas writes 3 as 3.0 in a column that has a gap, and a viewer's link may add options such as &zoom=50.
_PAGE_MARK = re.compile(r"#page=([0-9]{1,9})(\.0+)?(&[^#/]*)?$", re.IGNORECASE)
_PAGE_RANGE = re.compile(r"(?P<only>\d{1,9})|(?P<first>\d{0,9})\.\.(?P<last>\d{0,9})", re.ASCII)
_START_BYTES = 1024
_KEPT_OPEN = 2

DocumentFile = bytes | Path
"""A document's content, or its path on this machine."""


def split_page(reference: str) -> tuple[str, int | None]:
    """Split `a.pdf#page=3` into the file and the page's number. Without such an ending, that is None."""
    found = _PAGE_MARK.search(reference[-100:])
    return (reference[: -len(found[0])], int(found[1])) if found else (reference, None)


def page_name(file: str, number: int) -> str:
    return f"{file}#page={number}"


def page_range(pages: int | str | None) -> range:
    """Parse a choice of pages, such as 3, `1..10` or `5..`. Both ends are included, and None means all."""
    if found := _PAGE_RANGE.fullmatch(".." if pages is None else str(pages).replace(" ", "")):
        first, last = found["only"] or found["first"] or 1, found["only"] or found["last"] or sys.maxsize - 1
        if 1 <= int(first) <= int(last):
            return range(int(first), int(last) + 1)
    raise UsageError(f"write one page or a range, counted from 1, such as 3, 1..10 or 5.., not {pages!r:.40}")


def has_pages(data: bytes) -> bool:
    """Whether a file is a PDF or a TIFF of several pages. It does not open a PDF."""
    with suppress(BadRequestError):  # Decoding it as an image reports the damage.
        return is_pdf(data) or (is_tiff(data) and len(page_frames(io.BytesIO(data), 2)) > 1)
    return False


class _Frames:
    """The pages of an image file. Only a TIFF can have more than one."""

    def __init__(self, file: IO[bytes], tiff: bool) -> None:
        self._file = file
        self._image: Image.Image | None = None
        self._frames = page_frames(file, MAX_PAGES + 1) if tiff else [0]
        self.pages = len(self._frames) or 1

    def render(self, number: int, white_level: int | None, max_pixels: int | None) -> Image.Image:
        if self.pages == 1:
            _check_pixels(number, pixel_count(data := self._rewound().read()), max_pixels)
            return decode_picture(data, white_level)
        with self._frame(number) as frame:
            _check_pixels(number, frame.width * frame.height, max_pixels)
            return frame_to_picture(frame, white_level)

    def cut(self, number: int) -> bytes | None:
        if self.pages == 1:
            return None
        with self._frame(number) as frame:
            return frame_to_file(frame)

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def _frame(self, number: int) -> Iterator[Image.Image]:
        """Yield a page. The image is kept for the next one, because it remembers where each page starts."""
        image, self._image = self._image, None
        try:
            # A frame that has been loaded no longer shows its depth, so it is not used twice.
            if image is None or image.tell() == self._frames[number - 1]:
                image = TiffImagePlugin.TiffImageFile(self._rewound())
            image.seek(self._frames[number - 1])
            yield image
        except BadRequestError:
            raise
        except Exception as error:  # Pillow's decoders raise anything from SyntaxError to struct.error
            raise BadRequestError(f"page {number} of the TIFF is damaged: {error}") from error
        self._image = image

    def _rewound(self) -> IO[bytes]:
        self._file.seek(0)
        return self._file


class Document:
    """An open PDF or image file. Its pages count from 1."""

    def __init__(self, source: DocumentFile | IO[bytes]) -> None:
        with ExitStack() as on_error:
            file = on_error.enter_context(_as_file(source))
            start = file.read(_START_BYTES)
            self._reader = Pdf(file) if is_pdf(start) else _Frames(file, is_tiff(start))
            on_error.pop_all()
        self.is_pdf, self.pages = is_pdf(start), self._reader.pages
        if self.pages > MAX_PAGES:
            self.close()
            raise TooLargeError(f"the file has more than {MAX_PAGES:,} pages; split it")

    def render(
        self,
        number: int | None,
        dpi: int | None = None,
        side: int | None = None,
        white_level: int | None = None,
        max_pixels: int | None = None,
    ) -> Image.Image:
        """Return a page as an RGB picture. Only a file of one page needs no `number`.

        A PDF's page has the resolution `dpi`, or else a shorter side of `side` pixels. A TIFF's page keeps
        its own pixels.
        """
        if isinstance(self._reader, Pdf):
            return self._reader.render(self._checked(number), dpi, side, max_pixels)
        return self._reader.render(self._checked(number), white_level, max_pixels)

    def cut(self, number: int) -> bytes | None:
        """Return a file of just this page that gives the same picture, or None if none can be made."""
        return self._reader.cut(self._checked(number))

    def close(self) -> None:
        self._reader.close()

    def _checked(self, number: int | None) -> int:
        if number is None and self.pages > 1:
            raise BadRequestError(
                f"the file has {self.pages:,} pages, and an image is one of them; name it, as in "
                "FILE#page=1, or have a job read them all with --pages 1.."
            )
        if number is not None and not 1 <= number <= self.pages:
            raise BadRequestError(f"there is no page {number}: the file's pages are 1 to {self.pages:,}")
        return number or 1


def render_page(
    file: DocumentFile,
    number: int | None,
    dpi: int | None = None,
    side: int | None = None,
    white_level: int | None = None,
) -> Image.Image:
    """Open a file, and return one page as `Document.render` does."""
    with closing(Document(file)) as document:
        return document.render(number, dpi, side, white_level)


def list_pages(file: str | os.PathLike[str], pages: int | str | None = None) -> list[str]:
    """Return a name such as `a.pdf#page=3` for each page of a PDF or a TIFF, to give as a request's image.

    `file` is a path or a URL. `pages` keeps some of them, such as `"1..10"`.
    """
    name, wanted = os.fspath(file), page_range(pages)
    source = fetch({"location": name}) if "://" in name.removeprefix("file://") else Path(absolute(name))
    with closing(Document(source)) as document:
        return [page_name(name, number) for number in range(1, document.pages + 1) if number in wanted]


_open: dict[object, Document] = {}
_using = threading.Lock()


@contextmanager
def kept_open(file: DocumentFile, key: object) -> Iterator[Document]:
    """Yield the document, and keep it open for its next page. `key` must identify the file's content."""
    with _using:
        _open[key] = document = _open.pop(key, None) or Document(file)
        while len(_open) > _KEPT_OPEN:
            _open.pop(next(iter(_open))).close()
        yield document


@atexit.register
def _close_all() -> None:
    """Otherwise pypdfium2 prints a warning for each as the program ends."""
    with _using:
        while _open:
            _open.popitem()[1].close()


def _as_file(source: DocumentFile | IO[bytes]) -> IO[bytes]:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    return open_file(os.fspath(source)) if isinstance(source, Path) else source


def _check_pixels(number: int, pixels: int, most: int | None) -> None:
    if most and pixels > most:
        raise TooLargeError(
            f"page {number} has {pixels:,} pixels, more than {most:,} (max_pixels); scale it down"
        )
