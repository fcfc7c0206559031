"""Bodies that are small on the wire, and huge once parsed or processed."""

import base64
from dataclasses import replace

import numpy as np
import pytest

from tests.deployments.fakes import INFO, FakeBackend, png
from vlmtap.deployments.ingress.schema import DetokenizeBody, EmbeddingsBody, FeaturesBody


def repeated(item, count):
    return f"[{','.join([item] * count)}]"


def thin(length):
    return "data:image/png;base64," + base64.b64encode(png(np.zeros((1, length, 3), np.uint8))).decode()


@pytest.mark.parametrize(
    ("route", "field", "item", "count", "limit"),
    [
        ("features", "messages", "{}", 50_000, "50,000 strings, lists and objects"),
        ("features", "taps", r'"\\"', 50_000, "50,000 strings, lists and objects"),
        ("embeddings", "input", "[]", 50_000, "50,000 strings, lists and objects"),
        ("detokenize", "token_ids", "1", 2_000_001, "2,000,000 values"),
        ("features", "prompt_token_ids", "1" * 101, 1, "100 digits"),
    ],
    ids=range(5),
)
def test_a_huge_list_is_refused_unparsed(server, route, field, item, count, limit):
    reply = server.http.post(f"/v1/{route}", content=f'{{"{field}": {repeated(item, count)}}}')
    assert (reply.status_code, limit in reply.text) == (413, True)


def test_so_is_one_in_a_form(server):
    reply = server.http.post("/v1/features", files={"messages": (None, repeated("{}", 50_000))})
    assert (reply.status_code, "messages has more than 50,000" in reply.text) == (413, True)


def test_what_a_text_holds_is_not_counted(server):
    text = '\\"{[,' * 60_000 + "1" * 200
    assert server.http.post("/v1/embeddings", json={"input": "a", "user": text}).status_code == 200


def test_only_the_first_wrong_entry_of_a_list_is_described():
    wrong = [None] * 5000
    for kind, fields in (
        *(
            (FeaturesBody, {name: wrong})
            for name in ("messages", "prompt_token_ids", "images", "taps", "stop")
        ),
        (FeaturesBody, {"messages": [{"role": "user", "content": wrong}]}),
        (EmbeddingsBody, {"input": wrong}),
        (EmbeddingsBody, {"input": [wrong]}),
        (DetokenizeBody, {"token_ids": wrong}),
    ):
        with pytest.raises(ValueError, match=r"^1 validation error"):
            kind.model_validate(fields)


@pytest.mark.parametrize(("turns", "parts", "status"), [(1024, 4, 200), (1025, 1, 413), (1, 4097, 413)])
def test_a_conversation_has_a_longest(server, turns, parts, status):
    backend = FakeBackend()
    backend.info = replace(INFO, max_tokens=2000)
    server.configure(backend)
    messages = [{"role": "user", "content": [{"type": "text", "text": ""}] * parts}] * turns
    assert server.post(messages=messages).status_code == status


@pytest.mark.parametrize(("lengths", "status"), [([1000, 1000, 10], 200), ([10_000], 413), ([1000] * 3, 413)])
def test_thin_images_share_one_limit(server, lengths, status):
    images = list(map(thin, lengths))
    assert server.post(images=images).status_code == status
    assert server.http.post("/v1/embeddings", json={"input": images}).status_code == status
