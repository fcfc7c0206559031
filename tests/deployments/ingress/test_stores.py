import asyncio
import hashlib
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
import torch

import vlmtap
from tests.deployments.fakes import INFO, PIXELS, FakeBackend, png, record_for
from vlmtap.cli import main
from vlmtap.client import AsyncClient, Client
from vlmtap.deployments.ingress.stores import _digest, checked_root
from vlmtap.errors import BadRequestError, StoreError, UsageError
from vlmtap.store import Manifest, WriteSession
from vlmtap.types.generation import GenerationConfig
from vlmtap.types.request import Request, Video
from vlmtap.types.settings import SamplingSettings

TAPS = ["final", "final:all"]


@pytest.fixture
def client(server, tmp_path):
    server.configure(store_root=str(tmp_path / "root"), max_requests=16)
    with Client(server.url, retry_for=0) as client:
        yield client


def test_the_row_is_there_bit_for_bit_when_the_answer_comes(server, client, tmp_path):
    stored = client.store("cats", png(), id="../é", taps=TAPS)
    assert (stored.store, stored.created, server.backend.uploads) == (str(tmp_path / "root/cats"), True, 1)
    assert pq.read_table(stored.shard)["id"].to_pylist() == ["../é"]
    expected = record_for(server.backend.requests[0]).features
    torch.testing.assert_close(vlmtap.open(stored.store)["../é"].features, expected, rtol=0, atol=0)


def test_concurrent_and_repeated_requests_leave_each_id_once(server, client, tmp_path):
    async def store_all():
        async with AsyncClient(server.url) as client:
            return await asyncio.gather(*(client.store("many", id=name) for name in "abcdef" * 2))

    assert sorted(stored.id for stored in asyncio.run(store_all()) if stored.created) == list("abcdef")
    assert sorted(pq.read_table(tmp_path / "root/many")["id"].to_pylist()) == list("abcdef")


def test_an_id_or_a_store_is_not_reused_for_something_else(client):
    client.store("cats", png(), id="a")
    with pytest.raises(BadRequestError, match="from a different request"):
        client.store("cats", png(PIXELS[::-1]), id="a")
    with pytest.raises(UsageError, match="other settings"):
        client.store("cats", png(), id="b", taps=TAPS)


def test_a_request_s_digest_is_part_of_the_format(client):
    stored = client.store("cats", png(), id="a", prompt="Why?", seed=3)
    digest = hashlib.sha256(b'[[["user", [null, "Why?"]]], {"seed": 3}]' + hashlib.sha256(png()).digest())
    assert vlmtap.open(stored.store)["a"].meta == {"request_sha256": digest.hexdigest()}


def test_another_clip_or_generation_config_is_another_request():
    clips = [Video(b"", start=start, end=end) for start, end in ((None, None), (1, None), (None, 1))]
    requests = [Request("a", "", (clip,), sampling=SamplingSettings(max_new_tokens=1)) for clip in clips]
    configs = (GenerationConfig(), GenerationConfig(repetition_penalty=1.5))
    assert len({_digest(request, config) for request in requests for config in configs}) == 6


def test_inspect_does_not_call_the_store_unfinished(client, capsys):
    assert main(["inspect", client.store("cats", id="a").store]) == 0
    assert "run it again" not in capsys.readouterr().out


def test_a_jobs_store_is_left_alone(client, tmp_path):
    columns = tuple(bound.column for bound in INFO.catalog.bind(INFO.default_taps))
    with WriteSession(tmp_path / "root/job", Manifest({}, columns)), pytest.raises(UsageError, match="other"):
        client.store("job", id="a")
    assert len(vlmtap.open(tmp_path / "root/job")) == 0


def test_a_name_cannot_leave_the_root(server, client, tmp_path):
    for name in (
        "..",
        ".",
        "",
        "../a",
        "a/../../b",
        str(tmp_path / "a"),
        "a\\b",
        "a\n",
        "~",
        "s3://b",
        "a" * 101,
    ):
        with pytest.raises(BadRequestError, match=r"^store: "):
            client.store(name, id="a")
    assert (server.backend.requests, list(tmp_path.iterdir())) == ([], [])


def test_storing_needs_an_id_and_a_root(server, client):
    with pytest.raises(BadRequestError, match="by its id"):
        client.store("cats")
    server.configure()
    with pytest.raises(BadRequestError, match="--store-root"):
        client.store("cats", id="a")


def test_a_root_that_cannot_be_written_is_an_error_not_a_location(client, tmp_path):
    (tmp_path / "root").write_text("a file")
    with pytest.raises(StoreError):
        client.store("cats", id="a")
    with pytest.raises(UsageError, match=r"^store_root: "):
        checked_root(str(tmp_path / "root"))


def test_the_root_may_be_on_s3(server, client, s3_url):
    server.configure(store_root=s3_url)
    stored = client.store("cats", id="a")
    assert (stored.store, vlmtap.open(stored.store).ids()) == (f"{s3_url}/cats", ["a"])


@pytest.mark.parametrize(
    ("identity", "files", "cause"),
    [
        ({}, {"tokenizer.json": "2"}, r"the model's file tokenizer\.json has changed"),
        (
            {"revision": "c1", "dtype": "float16"},
            None,
            "start the service with --revision c0 --dtype float32$",
        ),
    ],
)
def test_a_service_with_another_model_says_what_differs(server, client, tmp_path, identity, files, cause):
    def restart(identity, files):
        backend, first = FakeBackend(), {"model": "a/b" if files is None else "/m", "revision": "c0"}
        identity = first | {"dtype": "float32"} | identity
        backend.info = replace(INFO, identity=identity, model_files={"model": files} if files else {})
        server.configure(backend, store_root=str(tmp_path))

    restart({}, files and {"tokenizer.json": "1"})
    client.store("cats", id="a")
    restart(identity, files)
    with pytest.raises(UsageError, match=cause):
        client.store("cats", id="b")
    assert vlmtap.open(tmp_path / "cats").ids() == ["a"]
