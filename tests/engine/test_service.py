"""`vlmtap serve` with a real engine, through its HTTP routes."""

import base64
import os
import socket
import subprocess
import sys

import openai
import PIL.Image
import pytest
import torch

import vlmtap
from tests.engine.harness import TOLERANCE, ask, assert_same, reference_for
from tests.engine.test_whole_job import bind, encoded
from tests.tiny import build, picture
from vlmtap.messages import build_prompt
from vlmtap.request import Request
from vlmtap.settings import DEFAULT_PROMPT, Prompting

pytestmark = pytest.mark.engine

TAPS = ["layer.1:all", "vision.0:patches:mean", "final:last_step"]
CAT = picture(90, 60, seed=1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(build("llava", tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def url(model, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vlmtap", "serve", "--model", model, "--port", str(port)]
    command += ["--store-root", tmp_path_factory.mktemp("stores")]
    environment = os.environ | {"RAY_ADDRESS": "local"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as service:
        try:
            assert service.stdout.readline().startswith("Serving at")
            yield f"http://127.0.0.1:{port}"
        finally:
            service.terminate()
    assert service.returncode == 0


def expected(model, request):
    return reference_for(model).extract(request, bind(model, request.taps))


def test_features_match_transformers(url, model):
    wanted = expected(model, ask(TAPS, CAT, prompt="Why?", max_new_tokens=3))
    parts = [{"type": "image", "image": PIL.Image.fromarray(CAT)}, {"type": "text", "text": "Why?"}]
    with vlmtap.Client(url) as client:
        for question in (
            {"image": CAT, "prompt": "Why?"},
            {"image": CAT, "prompt": "<image>\nWhy?"},
            {"messages": [{"role": "user", "content": parts}]},
        ):
            assert_same(client.extract(**question, taps=TAPS, max_new_tokens=3), wanted)
        with pytest.raises(vlmtap.BadRequestError, match="4 blocks"):
            client.extract(CAT, taps="layer.9")


def test_a_stored_row_with_a_prefill(url, model):
    request = Request("a", build_prompt(Prompting(prefill="It is"), 1), (CAT,), tuple(TAPS))
    with vlmtap.Client(url) as client:
        stored = client.store("probe", CAT, id="a", prefill="It is", taps=TAPS)
    assert_same(vlmtap.open(stored.store)["a"], expected(model, request))


def test_the_openai_client(url, model):
    image = "data:image/png;base64," + base64.b64encode(encoded(CAT)).decode()
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        reply = client.embeddings.create(model=model, input=["Why?", image])
    requests = [ask(["v=final:last+l2"], prompt="Why?"), ask(["v=final:last+l2"], CAT, prompt=DEFAULT_PROMPT)]
    for item, request in zip(reply.data, requests, strict=True):
        wanted = expected(model, request).features["v"]
        torch.testing.assert_close(torch.tensor(item.embedding), wanted, atol=TOLERANCE, rtol=0)
