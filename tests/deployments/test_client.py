import asyncio
import base64
import io
import socket
from dataclasses import fields

import numpy as np
import pytest
import torch
from PIL import Image

import vlmtap
from tests.deployments.fakes import PIXELS, ReferenceBackend, png, record_for
from tests.tiny import build
from vlmtap import client as client_module
from vlmtap.client import AsyncClient, Client
from vlmtap.errors import BadRequestError, CaptureError, TooLargeError, UnavailableError, UsageError
from vlmtap.io.images import decode_image
from vlmtap.types.request import Embeddings, Video

PARTS = ("features", "positions", "patches", "indices")
TAPS = ["final", "final:all", "layer.0:all", "final:generated", "final:generated:mean"]


@pytest.fixture
def client(server):
    with Client(server.url, retry_for=0) as client:
        yield client


def assert_same(record, expected):
    for name, value in ((field.name, getattr(expected, field.name)) for field in fields(record)):
        if name in PARTS:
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


def test_every_form_of_a_tensor_arrives_and_only_if_an_edit_names_it(server, client, tmp_path):
    values = np.linspace(-1, 1, 8, dtype=np.float32)
    np.save(path := tmp_path / "T.npy", values)
    for given in (
        values,
        values.tolist(),
        torch.tensor(values, requires_grad=True).double(),
        path,
        str(path),
    ):
        client.extract(edits="layer.0+add[T]", tensors={"T": given, "unused": tmp_path / "missing.npy"})
        np.testing.assert_equal(server.backend.requests.pop().edit_settings.tensors, {"T": values[None]})


def test_operations_and_edits_reach_a_model_and_come_back_in_every_form(server, client, tmp_path):
    backend = ReferenceBackend(build("llava_siglip", tmp_path / "model", layers=2))
    server.configure(backend, store_root=str(tmp_path / "stores"))
    taps = ["lens=layer.1:image+norm+logits+top3", "next=final+logits+top2", "look=layer.1.attention:image"]
    taps += ["none=final:generated+top2", "nothing=final:generated:mean+top2", "score=logprob:text"]
    steer = {"edits": ["layer.0+add[T,3]"], "tensors": {"T": np.linspace(-1, 1, 256).tolist()}}
    plain, record = client.extract(PIXELS, taps=taps), client.extract(PIXELS, taps=taps, id="a", **steer)
    expected = asyncio.run(backend.extract(backend.requests[-1], None))
    assert_same(record, expected)
    assert not torch.equal(record.indices["lens"], plain.indices["lens"])
    assert torch.equal(record.grid("look"), record.features["look"].T.reshape(4, 6, 6))

    reply = server.post(images=[base64.b64encode(png()).decode()], taps=taps, **steer).json()
    assert reply["indices"] == {name: indices.tolist() for name, indices in expected.indices.items()}
    stored = vlmtap.open(client.store("steered", PIXELS, taps=taps, id="a", **steer).store)["a"]
    for part in PARTS:
        torch.testing.assert_close(getattr(stored, part), getattr(expected, part), rtol=0, atol=0)
    assert torch.equal(stored.grid("lens"), record.grid("lens"))


@pytest.mark.parametrize(
    "other", [{"edits": []}, {"edits": "layer.0+add[T,2]"}, {"tensors": {"T": [2] * 8}}], ids=str
)
def test_a_store_takes_only_rows_with_its_own_edits(server, client, tmp_path, other):
    server.configure(store_root=str(tmp_path))
    own = {"edits": "layer.0+add[T]", "tensors": {"T": [1] * 8}}
    assert [client.store("steered", id=name, **own).created for name in "aab"] == [True, False, True]
    for name in "ac":
        with pytest.raises(UsageError, match="other settings"):
            client.store("steered", id=name, **own | other)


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


def test_a_video_reaches_the_engine_in_every_form(server, client):
    written = [
        {"role": "user", "content": [{"type": "video", "video": b"film"}, {"type": "text", "text": "Why?"}]}
    ]
    client.extract(video=b"film", prompt="<video>\nWhy?", fps=2)
    client.extract(messages=written, fps=2)
    server.http.post(
        "/v1/features", data={"prompt": "Why?", "fps": "2"}, files={"video": b"film"}
    ).raise_for_status()
    client.extract(video=[png(), png()], prompt="Why?")
    *files, frames = server.backend.requests
    film = Video(b"film", fps=2, max_pixels=80_000_000)
    assert [(one.prompt, one.images) for one in files] == [(frames.prompt, (film,))] * 3
    assert frames.images == (Video((png(), png()), max_pixels=80_000_000),)
    with pytest.raises(BadRequestError, match="either images or one video"):
        client.extract(PIXELS, video=b"film")
