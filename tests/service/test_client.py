import asyncio
import io
import socket

import numpy as np
import pytest
import torch
from PIL import Image

from tests.service.fakes import PIXELS, png, record_for
from vlmtap import client as client_module
from vlmtap.client import AsyncClient, Client
from vlmtap.errors import BadRequestError, CaptureError, TooLargeError, UnavailableError, UsageError
from vlmtap.images import decode_image
from vlmtap.request import Embeddings

TAPS = ["final", "final:all", "layer.0:all", "final:generated", "final:generated:mean"]


@pytest.fixture
def client(server):
    with Client(server.url, retry_for=0) as client:
        yield client


def assert_same(record, expected):
    for name, value in vars(expected).items():
        if name in ("features", "positions", "patches"):
            torch.testing.assert_close(getattr(record, name), value, rtol=0, atol=0)
        else:
            assert getattr(record, name) == value


def test_a_record_arrives_bit_for_bit(server, client):
    assert_same(client.extract(png(), taps=TAPS, id="é/1"), record_for(server.backend.requests[0]))


def test_every_form_of_an_image_gives_the_same_pixels(server, client, tmp_path):
    (path := tmp_path / "a.png").write_bytes(png())
    client.extract(images=[path, str(path), png(), Image.fromarray(PIXELS), PIXELS])
    sent = server.backend.requests[0].images
    assert [np.array_equal(decode_image(image), PIXELS) for image in sent] == [True] * 5


@pytest.mark.parametrize(("mode", "kind"), [("RGB", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("P", "PNG")])
def test_a_pil_image_is_treated_as_its_file(server, client, mode, kind):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.fromarray(np.dstack([PIXELS, PIXELS[:, :, 0]])).convert(mode).save(file, kind, exif=exif)
    client.extract(Image.open(file))
    assert np.array_equal(decode_image(server.backend.requests[0].images[0]), decode_image(file.getvalue()))


def test_embeddings_arrive_bit_for_bit(server, client):
    values = torch.arange(12.0, requires_grad=True).reshape(3, 4).T.bfloat16()
    client.extract(Embeddings(values, grid=(2, 2)))
    (sent,) = server.backend.requests[0].images
    torch.testing.assert_close(sent.values, values, rtol=0, atol=0)
    assert sent.grid == (2, 2)


@pytest.mark.parametrize("kind", [BadRequestError, TooLargeError, CaptureError, UnavailableError])
def test_errors_keep_their_class_and_message(server, client, kind):
    server.backend.errors = [kind("the cause")]
    with pytest.raises(kind, match=r"^the cause$") as caught:
        client.extract()
    assert caught.type is kind


def test_both_clients_retry_on_overload_and_on_nothing_else(server, monkeypatch):
    monkeypatch.setattr(client_module.random, "uniform", lambda low, high: 0)

    def extract():
        with Client(server.url) as client:
            return client.extract(taps=TAPS)

    async def extract_async():
        async with AsyncClient(server.url) as client:
            return await client.extract(taps=TAPS)

    for call in (extract, lambda: asyncio.run(extract_async())):
        server.backend.errors = [UnavailableError("busy"), CaptureError("lost"), UnavailableError("busy")]
        with pytest.raises(CaptureError):
            call()
        assert_same(call(), record_for(server.backend.requests[-1]))


def test_the_key_is_sent(server, client):
    server.configure(api_key="secret")
    with pytest.raises(UsageError, match="API key"):
        client.extract()
    with Client(server.url, api_key="secret") as trusted:
        assert trusted.extract(id="a").id == "a"


def test_mistakes_get_one_line(client, tmp_path):
    with pytest.raises(BadRequestError, match="No such file"):
        client.extract(tmp_path / "missing.png")
    with pytest.raises(UsageError, match="a list as images="):
        client.extract(images="a.png")
    with pytest.raises(UsageError, match="not Tensor"):
        client.extract(torch.zeros(2, 2))
    with pytest.raises(UsageError, match="not the URL"):
        Client("127.0.0.1:8000")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(UnavailableError, match="no answer from"):
            Client(f"http://127.0.0.1:{silent.getsockname()[1]}").extract()
