"""Pages of PDFs and TIFFs over HTTP. The backend renders them as a preparer would."""

import base64

import pytest

import vlmtap
from tests.deployments.fakes import FakeBackend, png
from tests.documents import encrypted_pdf, page_shown, pdf, tiff
from vlmtap.actors.preprocess.files import fetch_media, to_picture
from vlmtap.deployments.ingress.stores import _digest
from vlmtap.errors import BadRequestError


class RenderingBackend(FakeBackend):
    async def extract(self, request, limits):
        self.pictures = [to_picture(fetch_media(image)) for image in request.images]
        return await super().extract(request, limits)


@pytest.fixture
def server(server):
    server.configure(RenderingBackend(), max_pixels=5_000_000)
    return server


def encoded(data):
    return base64.b64encode(data).decode()


def test_a_page_is_named_by_a_field_or_after_its_file(server):
    files = [f"data:application/pdf;base64,{encoded(pdf(3))}#page=3", encoded(pdf(3)), encoded(tiff(2))]
    assert server.post(images=files, page=2, dpi=36).status_code == 200
    assert [(page_shown(one), one.size) for one in server.backend.pictures] == [
        (3, (36, 48)),
        (2, (36, 48)),
        (2, (8, 6)),
    ]
    reply = server.http.post("/v1/features", files={"images": pdf(3)}, data={"page": "3"})
    assert (reply.status_code, page_shown(server.backend.pictures[0])) == (200, 3)
    assert server.post(images=[encoded(pdf(1)), encoded(png())], dpi=36).status_code == 200
    assert server.backend.requests[-1].images[1] == png()


@pytest.mark.parametrize(
    ("files", "fields", "status", "cause"),
    [
        ([pdf(3)], {}, 400, "has 3 pages"),
        ([tiff(2)], {}, 400, "has 2 pages"),
        ([pdf(3)], {"page": 0}, 400, "page must be at least 1"),
        ([encrypted_pdf()], {"page": 1}, 400, "encrypted"),
        ([pdf(1)] * 2, {"dpi": 1500}, 413, "1500x2000, more than 2,500,000 pixels (max_pixels)"),
    ],
    ids=range(5),
)
def test_refusals(server, files, fields, status, cause):
    reply = server.post(images=list(map(encoded, files)), **fields)
    assert reply.status_code == status and cause in reply.text


def test_the_client_sends_only_the_page(server, tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(data := pdf(200))
    with vlmtap.Client(server.url) as client:
        for given in (
            {"image": vlmtap.pages(path)[149]},
            {"image": data, "page": 150},
            {"image": path, "page": 150},
        ):
            client.extract(**given, dpi=36)
            assert (page_shown(server.backend.pictures[0]), server.backend.pictures[0].width) == (150, 36)
            assert len(server.backend.requests[-1].files[0]) < len(data) / 20
        with pytest.raises(BadRequestError, match="has 200 pages"):
            client.extract(path)


def test_a_stream_sends_each_page_with_its_dpi(server):
    rows = [{"id": "a", "pdf": pdf(4)}]
    records = vlmtap.stream(rows, server.url, unit="request", dpi=18, pages="2..")
    assert sorted(record.id for record in records) == ["a#page=2", "a#page=3", "a#page=4"]
    pictures = {one.id: to_picture(fetch_media(one.images[0])) for one in server.backend.requests}
    assert {name: (page_shown(one), one.width) for name, one in pictures.items()} == {
        f"a#page={n}": (n, 18) for n in (2, 3, 4)
    }


def test_a_store_tells_another_page_or_dpi_from_a_retry(server):
    for fields in ({"page": 1}, {"page": 1}, {"page": 2}, {"page": 1, "dpi": 9}):
        server.post(images=[encoded(pdf(2))], **fields)
    first, *others = (_digest(one, server.backend.info.generation) for one in server.backend.requests)
    assert [digest == first for digest in others] == [True, False, False]


def test_a_pdf_to_embed_is_not_taken_for_text(server):
    url = f"data:application/pdf;base64,{encoded(pdf(3))}#page=2"
    assert server.http.post("/v1/embeddings", json={"input": url}).status_code == 200
    assert list(map(page_shown, server.backend.pictures)) == [2]
