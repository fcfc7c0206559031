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
from openai.types import CreateEmbeddingResponse

import vlmtap
from tests.engine.harness import TOLERANCE, ask, assert_same, reference_for
from tests.engine.test_whole_job import bind, encoded
from tests.tiny import build, picture
from vlmtap.actors.planning.plan import plan_engine
from vlmtap.types.messages import build_prompt
from vlmtap.types.request import Request
from vlmtap.types.settings import DEFAULT_PROMPT, EngineSettings, PromptSettings

pytestmark = pytest.mark.engine

TAPS = ["layer.1:all", "vision.0:patches:mean", "final:last_step"]
CAT = picture(90, 60, seed=1)
DATA_URL = "data:image/png;base64," + base64.b64encode(encoded(CAT)).decode()
VECTOR = ("v=final:last+l2",)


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


def assert_embeds(reply, model, *requests):
    for item, request in zip(reply.data, requests, strict=True):
        wanted = expected(model, request).features["v"]
        torch.testing.assert_close(torch.tensor(item.embedding), wanted, atol=TOLERANCE, rtol=0)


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
    request = Request("a", build_prompt(PromptSettings(prefill="It is"), 1), (CAT,), tuple(TAPS))
    with vlmtap.Client(url) as client:
        stored = client.store("probe", CAT, id="a", prefill="It is", taps=TAPS)
    assert_same(vlmtap.open(stored.store)["a"], expected(model, request))


def test_edits_and_operations_in_a_reply_and_in_a_store(url, model):
    taps = ["lens=layer.2:image+norm+logits+top5", "look=layer.1.attention:image", "logprob:generated"]
    fields = {
        "edits": ["layer.0+add[T,2]"],
        "tensors": {"T": torch.linspace(-1, 1, 256)},
        "max_new_tokens": 2,
    }
    request = ask(taps, CAT, prompt="Why?", **fields)
    catalog = plan_engine(EngineSettings(model=model), None, generate=True, gpu=False).info.catalog
    edits = catalog.bind_edits(request.edit_settings.edits, request.edit_settings.tensors)
    wanted = reference_for(model).extract(request, catalog.bind(taps), edits=edits)
    with vlmtap.Client(url) as client:
        replied = client.extract(CAT, prompt="Why?", taps=taps, **fields)
        stored = client.store("steered", CAT, id="a", prompt="Why?", taps=taps, **fields)
    for record in (replied, vlmtap.open(stored.store)["a"]):
        assert_same(record, wanted)
        assert torch.equal(record.grid("look"), record.features["look"].T.reshape(4, 24, 24))


def test_the_page_s_taps_of_a_given_answer_are_those_of_generating_it(url, model):
    with vlmtap.Client(url) as client:
        first = client.extract(CAT, prompt="Why?", taps="layout=final:all+cols[..1]", max_new_tokens=4)
        given, written = first.prompt_token_ids, first.output_token_ids
        taps = [
            f"layer.*.attention[{len(given) - 1}..{len(given) + len(written) - 1}]:image",
            f"layer.1.attention[{len(given)}..{len(given) + 1}]:image",
            "final:9..12+logits+softmax+top5",
        ]
        again = client.extract(CAT, prompt="Why?", taps=taps, max_new_tokens=4)
        forced = client.extract(CAT, prompt_token_ids=given + written[:-1], taps=taps)
    wanted = expected(model, ask(taps, CAT, prompt="Why?", max_new_tokens=4))
    assert_same(again, wanted)
    torch.testing.assert_close(forced.features, wanted.features, atol=TOLERANCE, rtol=0)


def test_the_openai_client(url, model):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        (listed,) = client.models.list()
        reply = client.embeddings.create(model=listed.id, input=["Why?", DATA_URL])
    assert_embeds(reply, model, ask(VECTOR, prompt="Why?"), ask(VECTOR, CAT, prompt=DEFAULT_PROMPT))


def test_vllm_s_multimodal_request(url, model):
    parts = [{"type": "image_url", "image_url": {"url": DATA_URL}}, {"type": "text", "text": "Why?"}]
    body = {"model": model, "messages": [{"role": "user", "content": parts}], "encoding_format": "float"}
    tokens = reference_for(model).processor.tokenizer.encode("USER: <image>\nWhy?\nASSISTANT:")
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:

        def embed(**options):
            return client.post("/embeddings", cast_to=CreateEmbeddingResponse, body=body | options)

        whole = embed()
        assert_embeds(whole, model, ask(VECTOR, CAT, prompt="Why?"))
        without_start = embed(continue_final_message=False, add_special_tokens=False)
        assert_embeds(without_start, model, Request("a", tokens[1:], (CAT,), VECTOR))
        cut = embed(truncate_prompt_tokens=whole.usage.prompt_tokens - 3)
        assert_embeds(cut, model, Request("a", tokens[:-3], (CAT,), VECTOR))
