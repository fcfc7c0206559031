import asyncio
import base64
from dataclasses import replace

import openai
import pytest

from tests.service.fakes import CATALOG, INFO, ColorBackend, FakeBackend, png
from vlmtap.catalog import Point
from vlmtap.request import ImageSlot, Message
from vlmtap.settings import DEFAULT_PROMPT

DATA_URL = f"data:image/png;base64,{base64.b64encode(png()).decode()}"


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
