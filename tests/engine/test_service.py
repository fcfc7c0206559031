"""`vlmtap serve` with a real engine, through its HTTP routes."""

import base64
from functools import partial

import httpx
import openai
import PIL.Image
import pytest
import torch
from openai.types import CreateEmbeddingResponse
from safetensors.torch import load_file

import vlmtap
from tests.deployments.speculators_client import IGNORE_DEPRECATION, fetch_hidden_states
from tests.engine import questions
from tests.engine.harness import TOLERANCE, ask, assert_same, reference_for
from tests.engine.serving import serving
from tests.engine.streams import assert_streams_transformers_rows
from tests.engine.test_whole_job import bind, encoded
from tests.tiny import build, picture
from vlmtap.actors.planning.plan import plan_engine
from vlmtap.types import wire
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
def images(tmp_path_factory):
    return tmp_path_factory.mktemp("images")


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    return {"sae": questions.write_heads(tmp_path_factory.mktemp("heads"))["sae"]}


@pytest.fixture(scope="module")
def url(model, images, heads, tmp_path_factory):
    flags = ["--store-root", tmp_path_factory.mktemp("stores"), "--image-root", images]
    flags += ["--hidden-states-dir", tmp_path_factory.mktemp("states"), "--hidden-states-layer", "2"]
    flags += ["--head", f"sae={heads['sae']}"]
    with serving(model, *flags) as url:
        yield url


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


def test_a_stream(url, model, tmp_path):
    assert_streams_transformers_rows(url, partial(expected, model), tmp_path)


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


def test_heads_blocks_subspaces_and_clamps_in_a_reply_and_in_a_store(url, model, heads):
    taps = [
        "heads=layer.1.z:image/3,7,-1+heads[3,0]",
        'word=final:match["Why"]',
        "each=layer.2.attention[-3..,each]:box[0.4,0.4,0.6,0.6]",
        "tower=vision.1.attention[cls]:patches",
        "rest=final:generated",
    ]
    edits = [
        "layer.0:3..6+add[ROWS,2]",
        "layer.0+ablate[ROWS]",
        "layer.1.z+heads[1,2]+add[SHORT]",
        "layer.1.mlp_act+cols[17]+scale[0]",
        "layer.1:text+clamp[sae,417,40]",
        "layer.2..4.attention[text]:box[0,0,0.5,1]+block",
    ]
    fields = {"edits": edits, "tensors": questions.TENSORS, "max_new_tokens": 3}
    request = ask(taps, CAT, prompt="Why?", **fields)
    plan = plan_engine(EngineSettings(model=model, heads=heads), None, generate=True, gpu=False)
    bound = plan.info.catalog.bind_edits(edits, request.edit_settings.tensors)
    reference = reference_for(model, tuple(heads.items()))
    wanted = reference.extract(request, plan.info.catalog.bind(taps), edits=bound)
    with vlmtap.Client(url) as client:
        replied = client.extract(CAT, prompt="Why?", taps=taps, **fields)
        stored = client.store("knocked_out", CAT, id="a", prompt="Why?", taps=taps, **fields)
    for record in (replied, vlmtap.open(stored.store)["a"]):
        assert_same(record, wanted)
        torch.testing.assert_close(record.attention("each"), wanted.attention("each"), atol=TOLERANCE, rtol=0)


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


def chat(text="Why?", url=DATA_URL):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


def test_the_openai_client_streams_a_steered_answer(url, model):
    steering = {"edits": ["layer.0+add[T,2]"], "tensors": {"T": torch.linspace(-1, 1, 256).tolist()}}
    taps = ["scores=logprob:generated", "best=final:all/-12..+logits+logsoftmax+top2"]
    request = ask(taps, CAT, prompt="Why?", max_new_tokens=12, **steering)
    catalog = plan_engine(EngineSettings(model=model), None, generate=True, gpu=False).info.catalog
    edits = catalog.bind_edits(request.edit_settings.edits, request.edit_settings.tensors)
    wanted = reference_for(model).extract(request, catalog.bind(taps), edits=edits)
    assert wanted.output_token_ids != expected(model, request).output_token_ids
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        create = partial(client.chat.completions.create, model=model, messages=chat(), max_tokens=12)
        extra = steering | {"return_token_ids": True}
        choices = [
            chunk.choices[0] for chunk in create(stream=True, logprobs=True, top_logprobs=2, extra_body=extra)
        ]
        whole = create(extra_body=extra | {"taps": taps[:1]}).choices[0]
        sampled = create(temperature=1, extra_body=extra | {"top_k": 1}).choices[
            0
        ]  # Only one token can be drawn.
    assert len(choices) > 1
    streamed = [token for choice in choices for token in choice.token_ids]
    assert streamed == whole.token_ids == sampled.token_ids == wanted.output_token_ids
    assert "".join(choice.delta.content for choice in choices) == whole.message.content
    entries = [entry for choice in choices for entry in choice.logprobs.content]
    found = {
        "scores": torch.tensor([[entry.logprob] for entry in entries]),
        "best": torch.tensor([[one.logprob for one in entry.top_logprobs] for entry in entries]),
    }
    scores, best = wanted.features["scores"], wanted.features["best"][-len(entries) :]
    torch.testing.assert_close(found, {"scores": scores, "best": best}, atol=TOLERANCE, rtol=0)
    tapped = wire.decode_tensor(**whole.record["features"]["scores"])
    torch.testing.assert_close(tapped, scores, atol=TOLERANCE, rtol=0)


@IGNORE_DEPRECATION
def test_a_harness_scores_a_prompt_and_stops_at_a_text(url, model):
    tokens, taps = [40, 41, 42, 43], ("p=logprob:prompt", "best=final:prompt/before+logits+logsoftmax+top1")
    wanted = expected(model, Request("a", tokens, taps=taps)).features
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        create = partial(client.completions.create, model=model)
        for choice in create(prompt=[tokens] * 2, max_tokens=1, echo=True, logprobs=1).choices:
            scores, top = choice.logprobs.token_logprobs[1:-1], choice.logprobs.top_logprobs[1:-1]
            assert scores == pytest.approx(wanted["p"][:, 0].tolist(), abs=TOLERANCE)
            assert [max(one.values()) for one in top] == pytest.approx(
                wanted["best"][:, 0].tolist(), abs=TOLERANCE
            )
        text = create(prompt="A cat", max_tokens=24).choices[0].text
        stop = next(letter for letter in text[len(text) // 2 :] + text if letter != "\ufffd")
        choices = [
            chunk.choices[0]
            for chunk in create(prompt="A cat", max_tokens=24, stop=[stop, "never"], stream=True)
        ]
    assert ("".join(one.text for one in choices), choices[-1].finish_reason) == (
        text.partition(stop)[0],
        "stop",
    )


@IGNORE_DEPRECATION
def test_speculators_fetches_transformers_hidden_states(url, model, images):
    (photo := images / "cat.png").write_bytes(encoded(CAT))
    taps = ("h=layer.1,3:prompt",)
    answered = [*chat(url=f"file://{photo}"), {"role": "assistant", "content": "Because."}]
    for request, messages in (
        (Request("a", [40, 41, 42], taps=taps), None),
        (ask(taps, CAT, prompt="Why?", answer="Because."), answered),
    ):
        wanted = expected(model, request)
        with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
            found = load_file(fetch_hidden_states(client, wanted.prompt_token_ids, messages))
        states = torch.stack(list(wanted.features.values()), dim=1)
        assert found["token_ids"].tolist() == wanted.prompt_token_ids
        torch.testing.assert_close(found["hidden_states"], states, atol=TOLERANCE, rtol=0)
    rendered = httpx.post(f"{url}/v1/chat/completions/render", json={"messages": answered}, timeout=60)
    assert rendered.json() == {"token_ids": wanted.prompt_token_ids}


def test_pooling_gives_token_vectors(url, model):
    reply = httpx.post(f"{url}/pooling", json={"messages": chat(), "task": "token_embed"}, timeout=60)
    wanted = expected(model, ask(["v=final:all+l2"], CAT, prompt="Why?")).features["v"]
    torch.testing.assert_close(torch.tensor(reply.json()["data"][0]["data"]), wanted, atol=TOLERANCE, rtol=0)
