import asyncio
import base64
import math
from dataclasses import replace

import openai
import pytest

from tests.deployments.fakes import CATALOG, INFO, ColorBackend, FakeBackend, ReferenceBackend, png
from tests.tiny import build
from vlmtap.types.catalog import Point
from vlmtap.types.request import ImageSlot, Message
from vlmtap.types.settings import DEFAULT_PROMPT

DATA_URL = f"data:image/png;base64,{base64.b64encode(png()).decode()}"
PHOTO = {"type": "image_url", "image_url": {"url": DATA_URL, "detail": "high"}}
CHAT = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": [PHOTO, {"type": "text", "text": "Who?"}]},
]


@pytest.fixture(scope="module")
def embed(running_server):
    with openai.OpenAI(base_url=f"{running_server.url}/v1", api_key="secret", max_retries=0) as client:
        yield lambda input, **options: client.embeddings.create(input=input, **{"model": "fake"} | options)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "dimensions": 8}])
def test_vectors_come_in_the_order_of_their_inputs(server, embed, options):
    server.configure(ColorBackend(), api_key="secret")
    reply = embed(["r", "gb", "b"], **options)
    assert [one.embedding[:3] for one in reply.data] == [[1, 0, 0], [0, 0.5, 0.5], [0, 0, 1]]
    assert ([one.index for one in reply.data], reply.usage.total_tokens) == ([0, 1, 2], 4)
    assert server.backend.requests[0].taps == ("layer.1:last+l2",)


@pytest.mark.parametrize(
    ("given", "content", "images"),
    [
        ("a cat", ("a cat",), ()),
        (DATA_URL, (ImageSlot(), DEFAULT_PROMPT), (png(),)),
        ([{"image": DATA_URL, "text": "Who?"}], (ImageSlot(), "Who?"), (png(),)),
        ([{"text": DATA_URL}], (DATA_URL,), ()),
    ],
    ids=["text", "image", "both", "text that looks like an image"],
)
def test_texts_and_images_become_the_users_turn(server, embed, given, content, images):
    embed(given, extra_body={"tap": "final:image:mean"})
    (request,) = server.backend.requests
    assert (request.prompt, request.images) == ((Message("user", content),), images)
    assert request.taps == ("final:image:mean",)


@pytest.mark.parametrize("field", ["messages", "input"])
@pytest.mark.parametrize(("given", "count"), [(CHAT, 1), ([CHAT, CHAT], 2)])
def test_conversations_are_taken_as_vllm_takes_them(server, field, given, count):
    nulls = dict.fromkeys(("encoding_format", "dimensions", "truncate_prompt_tokens", "user"))
    reply = server.http.post("/v1/embeddings", json={field: given, "use_activation": False, **nulls})
    assert [len(one["embedding"]) for one in reply.json()["data"]] == [8] * count
    turns = (Message("system", ("Be brief.",)), Message("user", (ImageSlot(), "Who?")))
    asked = [(request.prompt, request.images, request.taps) for request in server.backend.requests]
    assert asked == [(turns, (png(),), ("layer.1:last",))] * count


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return ReferenceBackend(build("llava_siglip", tmp_path_factory.mktemp("model"), layers=1))


IMAGE = "<image>" * 36
WHOLE = f"<s>SYSTEM: Be brief.\nUSER: {IMAGE}\nWho?\nASSISTANT:"
OPENED = [*CHAT, {"role": "assistant", "content": [{"type": "text", "text": ""}]}]


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, WHOLE),
        ({"truncate_prompt_tokens": -1}, WHOLE),
        ({"add_generation_prompt": True}, WHOLE),
        ({"add_generation_prompt": False}, WHOLE.removesuffix("ASSISTANT:")),
        ({"add_special_tokens": False, "continue_final_message": False}, WHOLE.removeprefix("<s>")),
        ({"messages": OPENED, "continue_final_message": True, "add_special_tokens": True}, WHOLE + " "),
        ({"truncate_prompt_tokens": 51, "truncation_side": "left"}, WHOLE.partition("USER: ")[2]),
        ({"messages": None, "input": "0123456789" * 99, "truncate_prompt_tokens": 10}, "<s>USER: 012"),
        ({"messages": None, "input": "0" * 9999, "truncate_prompt_tokens": -1}, "<s>USER: " + "0" * 92),
        ({"messages": None, "input": "0" * 9999, "truncate_prompt_tokens": 100}, "<s>USER: " + "0" * 92),
    ],
    ids=range(10),
)
def test_vllms_options_shape_the_prompt(server, tiny, fields, text):
    server.configure(tiny, max_tokens=100)
    reply = server.http.post("/v1/embeddings", json={"messages": CHAT} | fields)
    assert reply.status_code == 200, reply.text
    tokens = tiny.prompt_processor.prepare(tiny.requests[-1]).layout.token_ids
    assert (tiny.prompt_processor.tokenizer.decode(tokens), reply.json()["usage"]["prompt_tokens"]) == (
        text,
        len(tokens),
    )


@pytest.mark.parametrize(("side", "most"), [("left", 50), ("right", 30), ("right", 3)])
def test_truncation_never_cuts_an_image(server, tiny, side, most):
    server.configure(tiny)
    fields = {"messages": CHAT, "truncate_prompt_tokens": most, "truncation_side": side}
    reply = server.http.post("/v1/embeddings", json=fields)
    assert (reply.status_code, "would cut into an image" in reply.text) == (400, True)


def test_a_url_is_embedded_as_text_with_a_warning(server):
    url = f"{server.url.replace('http', 'https')}/猫.png"
    warned, meant = (
        server.http.post("/v1/embeddings", json={"input": ["a", one]}) for one in (url, {"text": url})
    )
    assert warned.headers["x-vlmtap-warning"].startswith("input 1 is a URL, and was embedded as text")
    assert ("x-vlmtap-warning" in meant.headers, warned.json()) == (False, meant.json())
    assert {request.prompt[0].content for request in server.backend.requests} == {("a",), (url,)}


def test_the_model_is_listed(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        assert [(model.id, model.max_model_len) for model in client.models.list()] == [("fake", 100)]


def test_token_ids_are_one_input_or_several(server, embed):
    assert [len(embed(given).data) for given in ([1, 2], [[3], [4]])] == [1, 2]
    assert sorted(request.prompt for request in server.backend.requests) == [[1, 2], [3], [4]]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": "text-embedding-3-small"}, "set model to"),
        ({"dimensions": 4}, "has 8 dimensions"),
        ({"extra_body": {"tap": "final:all"}}, "one vector"),
        ({"extra_body": {"tap": "layer.*"}}, "one vector"),
        ({"extra_body": {"tap": "final+top2"}}, "has indices"),
        ({"extra_body": {"messages": CHAT}}, "either input or messages"),
        ({"extra_body": {"truncate_prompt_tokens": 0}}, "truncate_prompt_tokens"),
        ({"extra_body": {"add_generation_prompt": True, "continue_final_message": True}}, "only one of"),
        ({"extra_body": {"tap": "final+l2", "use_activation": False}}, "drop use_activation"),
        ({"extra_body": {"embed_dtype": "float16"}}, "embed_dtype"),
        ({"extra_body": {"tap": "final:generated:mean"}}, "selects no row of input 0"),
    ],
)
def test_what_would_give_another_vector_is_refused(server, embed, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        embed("a", **options)


@pytest.mark.parametrize("limit", ["max_inputs", "max_images", "max_reply_mb"])
def test_the_inputs_share_the_limits(server, embed, limit):
    backend = FakeBackend()
    wide = replace(CATALOG, points={"layer.1": Point("layer.1", 250_000, True)})
    backend.info = replace(INFO, catalog=wide)
    server.configure(backend, **{limit: 1})
    assert len(embed([DATA_URL]).data) == 1
    with pytest.raises(openai.APIStatusError, match=f"413.*{limit}"):
        embed([DATA_URL] * 2)


@pytest.mark.parametrize(("max_requests", "at_once"), [(1, 1), (8, INFO.batch_size)])
def test_a_long_list_takes_free_places_up_to_a_batch(server, embed, max_requests, at_once):
    class Counting(FakeBackend):
        running = most = 0

        async def extract(self, request, limits):
            self.running += 1
            self.most = max(self.most, self.running)
            await asyncio.sleep(0)
            self.running -= 1
            return await super().extract(request, limits)

    server.configure(Counting(), max_requests=max_requests)
    assert (len(embed(["a"] * 6).data), server.backend.most) == (6, at_once)


def test_a_checkpoint_s_own_embedding_can_be_cut_short(server, tmp_path):
    backend = ReferenceBackend(build("qwen3_vl", tmp_path / "Qwen3-VL-Embedding-2B", layers=1))
    server.configure(backend)
    whole, short = (
        server.http.post(
            "/v1/embeddings", json={"input": ["a cat", DATA_URL], "tap": "embedding", **more}
        ).json()["data"]
        for more in ({}, {"dimensions": 8})
    )
    for long, cut in zip(whole, short, strict=True):
        start = long["embedding"][:8]
        assert cut["embedding"] == pytest.approx([value / math.hypot(*start) for value in start], abs=1e-6)
