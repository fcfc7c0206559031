"""OpenAI's generation routes, through OpenAI's client."""

import asyncio
import base64
import json
import time

import openai
import pytest
import torch
from transformers import AutoModelForImageTextToText

from tests.deployments.fakes import ColorBackend, ReferenceBackend, png
from tests.deployments.speculators_client import IGNORE_DEPRECATION
from tests.documents import pdf
from tests.tiny import build
from vlmtap.errors import CaptureError, TooLargeError
from vlmtap.types import wire
from vlmtap.types.request import ImageSlot, Message
from vlmtap.types.streaming import AnswerOptions

pytestmark = IGNORE_DEPRECATION

DATA_URL = "data:image/png;base64," + base64.b64encode(png()).decode()
CHAT = [{"role": "user", "content": "rgb"}]
ROUTES = {
    "/v1/chat/completions": {"messages": CHAT},
    "/v1/chat/completions/render": {"messages": CHAT},
    "/v1/completions": {"prompt": "a"},
    "/pooling": {"input": "a"},
    **{path: {"query": "a", "documents": ["b"]} for path in ("/rerank", "/v1/rerank", "/v2/rerank")},
}


@pytest.fixture
def client(server):
    server.configure(ColorBackend())
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_a_chat_reaches_the_engine_with_its_images_edits_and_settings(server, client):
    parts = [{"type": "image_url", "image_url": {"url": DATA_URL}}, {"type": "text", "text": "<image>r"}]
    steering = {"edits": ["layer.1+add[T,2]"], "tensors": {"T": [1.0] * 8}, "top_k": -1}
    reply = client.chat.completions.create(
        model="fake", messages=[{"role": "user", "content": parts}], stop="\n", top_p=0.5, extra_body=steering
    )
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        "<image>r",
        "stop",
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, choice.model_extra) == (40, 9, {})
    (request,) = server.backend.requests
    assert (request.prompt, request.images) == ((Message("user", (ImageSlot(), "<image>r")),), (png(),))
    assert (request.taps, request.sampling.stop, request.sampling.temperature) == ((), ("\n",), 0)
    assert request.edit_settings.edits == ("layer.1+add[T,2]",)
    assert server.backend.options == AnswerOptions(fit_to_context=True, top_k=0, top_p=0.5)


def test_a_chat_can_name_a_page_of_a_pdf(server, client, tmp_path):
    (tmp_path / "report.pdf").write_bytes(report := pdf(3))
    server.configure(image_root=str(tmp_path))
    part = {"type": "image_url", "image_url": {"url": f"file://{tmp_path}/report.pdf#page=2"}}
    client.chat.completions.create(model="fake", messages=[{"role": "user", "content": [part]}])
    (page,) = server.backend.requests[0].images
    assert (page.source, page.number) == (report, 2)


def test_the_template_s_flags_change_the_prompt(server, tmp_path):
    folder = build("llava", tmp_path)
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text() + "{% if enable_thinking is false %}?{% endif %}")
    server.configure(backend := ReferenceBackend(folder))

    def rendered(turns, **flags):
        reply = server.http.post("/v1/chat/completions/render", json={"messages": turns} | flags)
        return backend.prompt_processor.tokenizer.decode(reply.json()["token_ids"])

    assert rendered(CHAT, chat_template_kwargs={"enable_thinking": False}) == rendered(CHAT) + "?"
    assert rendered(CHAT).endswith("ASSISTANT:")
    assert "ASSISTANT" not in rendered(CHAT, add_generation_prompt=False)
    assert rendered([*CHAT, {"role": "assistant", "content": "It is"}], continue_final_message=True).endswith(
        "It is"
    )
    assert rendered(CHAT, truncate_prompt_tokens=1) == "<s>"


def test_an_answer_can_be_sent_back_as_the_client_holds_it(server, client):
    answer = client.chat.completions.create(model="fake", messages=CHAT).choices[0].message
    client.chat.completions.create(
        model="fake", messages=[*CHAT, answer.model_dump(), CHAT[0] | {"type": "text"}]
    )
    assert [turn.role for turn in server.backend.requests[1].prompt] == ["user", "assistant", "user"]


def test_a_stream_has_a_chunk_a_token_then_the_taps_and_the_usage(server, client):
    fields = {"model": "fake", "messages": CHAT, "logprobs": True, "top_logprobs": 2}
    fields["extra_body"] = {"taps": "h=layer.1:all"}
    *chunks, last = client.chat.completions.create(
        **fields, stream=True, stream_options={"include_usage": True}
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert [(one.delta.role, one.delta.content, one.finish_reason) for one in choices] == [
        ("assistant", "r", None),
        (None, "g", None),
        (None, "b", None),
        (None, "", "stop"),
    ]
    whole = client.chat.completions.create(**fields)
    assert (last.choices, last.usage) == ([], whole.usage)
    assert [entry for one in choices for entry in one.logprobs.content] == whole.choices[0].logprobs.content
    assert [(one.token, one.logprob) for one in choices[0].logprobs.content[0].top_logprobs] == [
        ("r", -1),
        ("s", -2),
    ]
    plain = server.post(prompt="rgb", taps=["h=layer.1:all"], max_new_tokens=9).json()
    assert choices[-1].record == whole.choices[0].record == plain


def test_each_prompt_gets_n_answers_with_seeds_of_their_own(server, client):
    fields = {"model": "fake", "prompt": [[97, 98], [99]], "n": 2, "temperature": 1, "max_tokens": 2}
    steering = {"edits": "layer.1+add[T]", "tensors": {"T": [1.0] * 8}}
    reply = client.completions.create(**fields, seed=5, extra_body=steering)
    found = [(one.index, one.text, one.finish_reason) for one in reply.choices]
    assert found == [(0, "ab", "length"), (1, "ab", "length"), (2, "c", "length"), (3, "c", "length")]
    assert reply.usage.prompt_tokens == 3
    requests = server.backend.requests
    assert {(one.id, one.sampling.seed) for one in requests} == {("request", 5), ("request-1", 5)}
    assert all(one.edit_settings.tensors.keys() == {"T"} for one in requests)
    texts = [""] * 4
    for chunk in client.completions.create(**fields, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == ["ab", "ab", "c", "c"]
    assert len({one.sampling.seed for one in requests[4:]}) == 4


def test_a_part_of_a_character_is_spelled_in_bytes(client):
    reply = client.completions.create(model="fake", prompt=[*"é".encode()], max_tokens=2, logprobs=0)
    assert reply.choices[0].logprobs.tokens == ["bytes:\\xc3", "bytes:\\xa9"]


def test_an_echoed_prompt_is_scored_as_transformers_scores_it(server, client, tmp_path):
    server.configure(ReferenceBackend(folder := build("llava", tmp_path)))
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    tokens = [40, 41, 42]
    with torch.no_grad():
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
        wanted = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(1)
    fields = {"model": str(folder), "prompt": [tokens], "echo": True, "logprobs": 1}
    (choice,) = client.completions.create(**fields, max_tokens=1, extra_body={"taps": ["h=final"]}).choices
    first, *scores, _ = choice.logprobs.token_logprobs
    assert (first, choice.logprobs.top_logprobs[0]) == (None, None)
    assert scores == pytest.approx(wanted[range(3), tokens[1:]].tolist(), abs=1e-5)
    best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:-1]]
    assert best == pytest.approx(wanted.amax(1).tolist(), abs=1e-5)
    greedy = [score == top for score, top in zip(scores, best, strict=True)]  # This is lm-eval's test.
    assert greedy == [False, False, True]
    assert choice.record["features"].keys() == {"h"}
    assert wire.decode_tensor(**choice.record["features"]["h"]).shape == (256,)
    (alone,) = client.completions.create(**fields | {"prompt": "A cat"}, max_tokens=0).choices
    assert (alone.text, alone.finish_reason) == ("A cat", "length")
    assert "".join(alone.logprobs.tokens).endswith("A cat")


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"model": "gpt-4o"}, 400, "set model to 'fake'"),
        ({"frequency_penalty": 0.5}, 400, "frequency_penalty is not supported"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format is not supported"),
        ({"until": ["a"]}, 400, 'unknown field "until"'),
        ({"n": 2}, 400, "give a temperature"),
        ({"echo": True, "stream": True}, 400, "drop echo or stream"),
        ({"logprobs": 21}, 400, "logprobs must be at most 20"),
        ({"stop": [""]}, 400, "cannot be empty"),
        ({"taps": ["layer.9"], "stream": True}, 400, "4 blocks"),
        ({"edits": ["layer.1+add[T]"]}, 400, "T"),
        ({"max_tokens": 1000, "prompt": [1]}, 413, "max_tokens"),
        ({"n": 257, "temperature": 1}, 413, "max_inputs"),
        ({"prompt": ["a"] * 256, "max_tokens": 999, "logprobs": 20}, 413, "max_reply_mb"),
    ],
)
def test_what_cannot_be_done_is_refused_before_the_model_runs(server, client, fields, status, message):
    reply = server.http.post("/v1/completions", json={"prompt": "a"} | fields)
    assert (reply.status_code, server.backend.requests) == (status, [])
    assert message in reply.json()["error"]["message"]


def test_settings_that_are_switched_off_or_null_pass(server, client):
    fields = {
        "presence_penalty": 0.0,
        "logit_bias": {},
        "num_beams": 1,
        "stop": None,
        "user": "me",
        "n": None,
    }
    assert server.http.post("/v1/completions", json={"prompt": "a"} | fields).status_code == 200


@pytest.mark.parametrize("path", ROUTES)
def test_the_key_and_the_limits_guard_every_route(server, path):
    server.configure(api_key="secret", max_body_mb=1)
    key = {"Authorization": "Bearer secret"}
    assert server.http.post(path, json=ROUTES[path]).status_code == 401
    assert server.http.post(path, json=ROUTES[path], headers=key | {"Origin": "null"}).status_code == 403
    assert server.http.post(path, content=b" " * 1_000_001, headers=key).status_code == 413


def test_a_stream_fails_with_a_status_at_first_and_with_an_event_later(server, client):
    server.backend.errors = [TooLargeError("too long")]
    with pytest.raises(openai.APIStatusError, match="too long") as refusal:
        client.chat.completions.create(model="fake", messages=CHAT, stream=True)
    assert refusal.value.status_code == 413

    async def fail():
        raise CaptureError("a rank failed")

    server.backend.after_token = fail
    stream = client.chat.completions.create(model="fake", messages=CHAT, stream=True)
    assert next(stream).choices[0].delta.content == "r"
    with pytest.raises(openai.APIError, match="a rank failed"):
        next(stream)


def assert_frees_its_place(server):
    assert server.backend.cancelled.wait(60)
    while (status := server.post().status_code) == 429:
        time.sleep(0.01)
    assert status == 200


def test_a_stream_holds_its_place_until_its_client_hangs_up(server, client):
    server.configure(ColorBackend(), max_requests=1)

    async def stall():
        try:
            await asyncio.Event().wait()
        finally:
            server.backend.cancelled.set()

    server.backend.after_token = stall
    with client.chat.completions.create(model="fake", messages=CHAT, stream=True) as stream:
        assert next(stream).choices[0].delta.content == "r"
        assert server.post().status_code == 429
    assert_frees_its_place(server)


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_before_the_first_token_cancels_the_request(server, stream):
    server.configure(max_requests=1)
    with server.unfinished("/v1/completions", json.dumps({"prompt": [0], "stream": stream}).encode()):
        assert server.backend.waiting.wait(60)
    assert_frees_its_place(server)
