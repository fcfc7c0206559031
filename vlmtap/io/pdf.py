"""Counts, renders and copies the pages of a PDF with PDFium."""

import io
import math
import re
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import IO

import pypdfium2 as pdfium
from PIL import Image

from vlmtap.errors import BadRequestError, TooLargeError
from vlmtap.io.images import MAX_ASPECT, MAX_PIXELS

FITTED_PIXELS = 4_000_000
"""The largest area of a page that is rendered without a dpi. It is about 200 dpi on A4 or Letter paper."""

_POINTS_PER_INCH = 72
_TAIL_BYTES = 4096
_CREATION_DATE = re.compile(rb"(?<=/CreationDate\(D:)\d+")
_FILE_ID = re.compile(rb"/ID\[<\w*><\w*>\]")
_CAUSES = {
    pdfium.raw.FPDF_ERR_PASSWORD: "is encrypted with a password; remove it, as `qpdf --decrypt` does",
    pdfium.raw.FPDF_ERR_SECURITY: "is encrypted in a way that PDFium cannot read; save a plain copy",
}

# PDFium may be in only one thread at a time, even for different files.
_PDFIUM = threading.RLock()


class Pdf:
    """An open PDF. It takes over `file`, and reads only the parts that it needs."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        # PDFium repairs a file that is cut short, and would give blank pages for what is missing.
        file.seek(max(0, file.seek(0, io.SEEK_END) - _TAIL_BYTES))
        if b"%%EOF" not in file.read():
            raise BadRequestError("the PDF is cut short: it has no end marker; copy or download it again")
        with _PDFIUM:
            try:
                self._pdf = pdfium.PdfDocument(file.getvalue() if isinstance(file, io.BytesIO) else file)
            except pdfium.PdfiumError as error:
                cause = _CAUSES.get(error.err_code, "is damaged or has no pages; PDFium cannot open it")
                raise BadRequestError(f"the PDF {cause}") from None
            if self._pdf.get_formtype() == pdfium.raw.FORMTYPE_XFA_FULL:
                self.close()
                raise BadRequestError("the PDF is an XFA form, which has no fixed pages; print it to a PDF")
            self._pdf.init_forms()  # Without it, filled-in fields may be left blank.
            self.pages = len(self._pdf)

    def render(self, number: int, dpi: int | None, side: int | None, max_pixels: int | None) -> Image.Image:
        """Render a page at `dpi`, or else with a shorter side of `side` pixels, up to `FITTED_PIXELS`."""
        with self._reading(number), closing(self._pdf[number - 1]) as page:
            width, height = _size_in_pixels(page.get_width(), page.get_height(), dpi, side)
            _check_size(number, width, height, max_pixels)
            # The bitmap's sides are rounded up, so the scale stays just below the exact one.
            scale = min(width / page.get_width(), height / page.get_height()) * (1 - 1e-9)
            with closing(page.render(scale=scale, rev_byteorder=True)) as bitmap:
                return bitmap.to_pil()

    def cut(self, number: int) -> bytes | None:
        """Return a PDF of one page, or None if the page would look different without the rest."""
        file = io.BytesIO()
        with self._reading(number), pdfium.PdfDocument.new() as single:
            single.import_pages(self._pdf, [number - 1])
            single.save(file)
        # Which layers (OCG) are hidden, and how form fields (Widget) are drawn, is set for the whole file.
        if b"/OCG" in (data := file.getvalue()) or b"/Widget" in data:
            return None
        # A service tells a retry by its bytes, so the time and the random id that PDFium adds are blanked.
        data = _CREATION_DATE.sub(lambda found: b"0" * len(found[0]), data, count=1)
        body, trailer, rest = data.rpartition(b"trailer")
        return body + trailer + _FILE_ID.sub(b"", rest)

    def close(self) -> None:
        with _PDFIUM:
            self._pdf.close()
        self._file.close()

    @contextmanager
    def _reading(self, number: int) -> Iterator[None]:
        with _PDFIUM:
            try:
                yield
            except pdfium.PdfiumError:
                raise BadRequestError(f"page {number} of the PDF is damaged; PDFium cannot load it") from None


def _size_in_pixels(width: float, height: float, dpi: int | None, side: int | None) -> tuple[int, int]:
    if not (width > 0 and height > 0):
        raise BadRequestError("the page is empty: its crop box lies outside it")
    if dpi:
        scale = dpi / _POINTS_PER_INCH
    else:
        scale = min((side or math.inf) / min(width, height), math.sqrt(FITTED_PIXELS / (width * height)))
    return math.ceil(width * scale - 1e-6), math.ceil(height * scale - 1e-6)


def _check_size(number: int, width: int, height: int, max_pixels: int | None) -> None:
    if width * height > (most := min(max_pixels or MAX_PIXELS, MAX_PIXELS)):
        raise TooLargeError(
            f"page {number} would be {width}x{height}, more than {most:,} pixels"
            f"{' (max_pixels)' * (most == max_pixels)}; give a lower dpi"
        )
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise TooLargeError(f"page {number} is over {MAX_ASPECT:,} times as long as it is wide; crop it")
