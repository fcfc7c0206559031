"""Pages of PDFs and TIFFs as pictures."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pypdfium2
import pytest
from PIL import Image

import vlmtap
from tests.documents import encrypted_pdf, page_shown, pdf, tiff, tiff_of
from vlmtap.errors import BadRequestError, TooLargeError, UsageError
from vlmtap.io import documents
from vlmtap.io.documents import Document, page_range, render_page
from vlmtap.io.images import decode_image

FONT = "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
TEXT = "0 0 1 rg BT /F 9 Tf 5 50 Td (Quarterly report) Tj ET"


@pytest.mark.parametrize("dpi", [72, 100, 150])
def test_a_page_is_what_pypdfium2_renders(dpi):
    data = pdf(3, (595.3, 841.9), page=FONT, draw=TEXT)
    with pypdfium2.PdfDocument(data) as plain:
        expected = plain[1].render(scale=dpi / 72).to_pil()
    assert np.array_equal(render_page(data, 2, dpi), expected)


@pytest.mark.parametrize(
    ("size", "page", "side", "expected"),
    [
        ((612, 792), "", 336, (336, 435)),
        ((612, 792), "/Rotate 90", 336, (435, 336)),
        ((612, 792), "/CropBox[0 0 100 50]", 336, (672, 336)),
        ((100, 400), "", None, (1000, 4000)),
        ((14400, 14400), "", 5000, (2000, 2000)),
    ],
)
def test_without_a_dpi_a_page_gets_the_shorter_side_that_is_asked_for(size, page, side, expected):
    assert render_page(pdf(1, size, page=page), None, side=side).size == expected


@pytest.mark.parametrize(
    ("data", "number", "kind", "cause"),
    [
        (encrypted_pdf(), 1, BadRequestError, "encrypted with a password"),
        (pdf(40)[:-900], 1, BadRequestError, "cut short"),
        (b"%PDF-1.4\nnothing\n%%EOF", 1, BadRequestError, "damaged"),
        (pdf(0), 1, BadRequestError, "no pages"),
        (pdf(2).replace(b"5 0 R]", b"9 0 R]"), 2, BadRequestError, "page 2 of the PDF is damaged"),
        (pdf(1, catalog="/NeedsRendering true/AcroForm<</XFA[]>>"), 1, BadRequestError, "XFA form"),
        (pdf(3), None, BadRequestError, "has 3 pages"),
        (tiff(3), None, BadRequestError, "has 3 pages"),
        (pdf(3), 4, BadRequestError, "no page 4: the file's pages are 1 to 3"),
        (tiff(3), 0, BadRequestError, "no page 0"),
        (tiff(3)[:400], 1, BadRequestError, "breaks off at page 2"),
        (pdf(1, (14400, 14400)), 1, TooLargeError, "14400x14400, more than 80,000,000 pixels"),
        (pdf(1, (14400, 2)), 1, TooLargeError, "2,000 times as long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_page_that_cannot_be_read_names_the_cause(data, number, kind, cause):
    with pytest.raises(kind, match=cause):
        render_page(data, number, 72)


@pytest.mark.parametrize("make", [pdf, tiff])
def test_a_file_has_a_limit_on_its_pages(make, monkeypatch):
    monkeypatch.setattr(documents, "MAX_PAGES", 3)
    assert page_shown(render_page(make(3), 3, 72)) == 3
    with pytest.raises(TooLargeError, match="more than 3 pages"):
        Document(make(4))


@pytest.mark.parametrize(("before", "after"), [(b"\xef\xbb\xbf", b""), (b"Warning: x\r\n", b"<html></html>")])
def test_stray_text_around_a_pdf_is_allowed(before, after):
    assert page_shown(render_page(before + pdf(2) + after, 2, 72)) == 2


def test_no_reader_of_single_images_drops_pages():
    for data, cause in ((tiff(2), "several pages"), (pdf(1), "is a PDF")):
        with pytest.raises(BadRequestError, match=cause):
            decode_image(data)


@pytest.mark.parametrize("options", [{}, {"big_tiff": True}, {"compression": "tiff_lzw"}])
def test_thumbnails_and_masks_are_not_pages(options):
    frames = [Image.new("RGB", (8, 6), (n, 0, 0)) for n in (1, 99, 2, 98)]
    for frame, kind in zip(frames, (2, 1, 2, 4), strict=True):
        frame.encoderinfo = {"tiffinfo": {254: kind}}
    with closing(Document(tiff_of(frames, **options))) as document:
        assert [page_shown(document.render(n + 1)) for n in range(document.pages)] == [1, 2]
    assert decode_image(tiff_of(frames[:2], **options))[0, 0, 0] == 1


@pytest.mark.parametrize("compression", ["raw", "tiff_adobe_deflate"])
@pytest.mark.parametrize("in_file", [False, True])
def test_a_tiffs_page_is_decoded_as_a_file_of_its_own_would_be(compression, in_file, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (6, 8, 4), np.uint8)
    colour, deep = Image.fromarray(noise), Image.fromarray(noise[..., 0].astype(np.uint16) * 257)
    pages = [
        (colour.convert("RGB").quantize(16), {}),
        (colour.convert("1"), {}),
        (colour.convert("RGB"), {274: 6}),
        (colour.copy(), {}),
        (deep.copy(), {274: 3}),
        (deep.copy(), {262: 0}),
        (colour.convert("L").resize((3, 9)), {}),
    ]
    expected = [decode_image(tiff_of([one], tiffinfo=tags, compression=compression)) for one, tags in pages]
    for frame, tags in pages:
        frame.encoderinfo = {"tiffinfo": tags}
    (path := tmp_path / "a.tif").write_bytes(tiff_of([one for one, _ in pages], compression=compression))
    with closing(Document(path if in_file else path.read_bytes())) as document:
        for number in (1, 2, 3, 3, 4, 5, 6, 7, 6, 3, 1):
            assert np.array_equal(document.render(number), expected[number - 1]), number
            assert np.array_equal(decode_image(document.cut(number)), expected[number - 1]), number


def test_a_cut_page_is_small_and_gives_the_same_picture():
    with closing(Document(data := pdf(200, page=f"{FONT}/Rotate 270", draw=TEXT))) as document:
        single = document.cut(150)
        assert np.array_equal(render_page(single, 1, 90), document.render(150, 90))
        assert len(single) < len(data) / 20
        assert single == document.cut(150) and b"(D:00000000" in single


def test_hidden_layers_stay_hidden_and_filled_in_fields_show():
    layered = pdf(
        2,
        catalog="/OCProperties<</OCGs[3 0 R]/D<</OFF[3 0 R]>>>>",
        page="/Resources<</Properties<</L 3 0 R>>>>",
        draw="/OC /L BDC 1 1 1 rg 0 0 72 96 re f EMC",
        more=["<</Type/OCG/Name(draft)>>"],
    )
    field = "<</Subtype/Widget/FT/Tx/T(a)/V(WWWW)/DA(/Helv 20 Tf 1 g)/Rect[5 5 70 40]/F 4>>"
    form = pdf(
        1, catalog="/AcroForm<</Fields[3 0 R]/NeedAppearances true>>", page="/Annots[3 0 R]", more=[field]
    )
    assert page_shown(render_page(layered, 2, 72)) == 2
    assert np.asarray(render_page(form, 1, 72)).max() > 200
    for data in (layered, form):
        with closing(Document(data)) as document:
            assert document.cut(1) is None


def test_threads_can_render_at_once():
    data = pdf(40, page=FONT, draw=TEXT)
    with ThreadPoolExecutor(8) as threads:
        shown = threads.map(lambda number: page_shown(render_page(data, number, 72)), range(1, 41))
    assert list(shown) == list(range(1, 41))


def test_pages_names_each_page(tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(pdf(4))
    assert vlmtap.pages(path) == [f"{path}#page={n}" for n in (1, 2, 3, 4)]
    assert vlmtap.pages(str(path), "3..9") == [f"{path}#page=3", f"{path}#page=4"]


def test_a_range_includes_both_ends():
    chosen = {text: [n for n in range(6) if n in page_range(text)] for text in (2, "2..3", "..2", "4 ..")}
    assert chosen == {2: [2], "2..3": [2, 3], "..2": [1, 2], "4 ..": [4, 5]}
    for wrong in (0, "0..3", "3..2", "1-3", "1,2", "", True):
        with pytest.raises(UsageError, match=r"such as 3, 1\.\.10"):
            page_range(wrong)
