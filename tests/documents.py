"""PDFs and TIFFs whose pages are known by their colours."""

import io

from PIL import Image

from tests.jobs.mock_engine import color


def pdf_of(objects, trailer=""):
    """A PDF of these objects, which are numbered from 1. The first is the catalog."""
    text, offsets = "%PDF-1.7\n", []
    for number, body in enumerate(objects, 1):
        offsets.append(len(text))
        text += f"{number} 0 obj\n{body}\nendobj\n"
    table = "".join(f"{offset:010} 00000 n \n" for offset in offsets)
    count = len(objects) + 1
    text += (
        f"xref\n0 {count}\n0000000000 65535 f \n{table}"
        f"trailer\n<</Size {count}/Root 1 0 R{trailer}>>\nstartxref\n{len(text)}\n%%EOF\n"
    )
    return text.encode("latin-1")


def stream(content, entries=""):
    return f"<</Length {len(content)}{entries}>>\nstream\n{content}\nendstream"


def pdf(pages, size=(72, 96), *, catalog="", page="", draw="", more=(), trailer=""):
    """Page N is filled with `color(N)`, and `draw` goes on top. `more` are the objects from 3 on."""
    first = 3 + len(more)
    kids = " ".join(f"{first + 2 * n} 0 R" for n in range(pages))
    objects = [
        f"<</Type/Catalog/Pages 2 0 R{catalog}>>",
        f"<</Type/Pages/Kids[{kids}]/Count {pages}/MediaBox[0 0 {size[0]} {size[1]}]>>",
        *more,
    ]
    for n in range(pages):
        fill = " ".join(f"{value / 255:.5f}" for value in color(n + 1))
        objects += [
            f"<</Type/Page/Parent 2 0 R/Contents {first + 2 * n + 1} 0 R{page}>>",
            stream(f"{fill} rg 0 0 {size[0]} {size[1]} re f {draw}"),
        ]
    return pdf_of(objects, trailer)


def encrypted_pdf():
    lock = f"<</Filter/Standard/V 1/R 2/P -4/O<{'11' * 32}>/U<{'22' * 32}>>>"
    return pdf(2, more=[lock], trailer="/Encrypt 3 0 R/ID[<00><00>]")


def tiff_of(frames, **options):
    file = io.BytesIO()
    frames[0].save(file, "TIFF", save_all=True, append_images=frames[1:], **options)
    return file.getvalue()


def tiff(pages, **options):
    return tiff_of([Image.new("RGB", (8, 6), tuple(color(n + 1))) for n in range(pages)], **options)


def page_shown(picture):
    """The number of the page that a picture shows."""
    red, green, _ = picture.getpixel((0, 0))
    return red + 256 * green
