"""/pooling and /v1/rerank, held against the models' own libraries."""

import base64
import json
from dataclasses import replace

import PIL.Image
import pytest
import torch

from tests.deployments.fakes import ColorBackend, ReferenceBackend, png
from tests.tiny import build, embedders, picture, scorers

PAGE = picture(112, 84, seed=1)
IMAGE = {
    "type": "image_url",
    "image_url": {"url": "data:image/png;base64," + base64.b64encode(png(PAGE)).decode()},
}


@pytest.fixture(scope="module")
def colqwen(tmp_path_factory):
    """The backend, and the library's token vectors of a query and of a page."""
    folder, model, processor = embedders.colqwen2(tmp_path_factory.mktemp("colqwen"))
    with torch.no_grad():
        query = model(**processor(text=["a cat"])).embeddings[0]
        inputs = processor(images=[PIL.Image.fromarray(PAGE)])
        # Left to itself, transformers gives the image the positions of text, unlike the model's authors.
        kinds = (inputs["input_ids"] == processor.image_token_id).int()
        positions, _ = model.vlm.get_rope_index(inputs["input_ids"], kinds, inputs["image_grid_thw"])
        page = model(**inputs, position_ids=positions).embeddings[0]
    return ReferenceBackend(folder), query, page


def error(reply):
    assert reply.status_code == 400
    return reply.json()["error"]["message"]


def test_token_vectors_come_from_pooling_and_not_from_embeddings(server, colqwen):
    backend, query, page = colqwen
    server.configure(backend)
    assert "/pooling" in error(server.http.post("/v1/embeddings", json={"input": "a cat"}))
    assert "a vector for each token" in error(
        server.http.post("/pooling", json={"input": "a", "task": "embed"})
    )
    body = {"input": ["a cat", [{"role": "user", "content": [IMAGE]}]], "truncate_prompt_tokens": -1}
    reply = server.http.post("/pooling", json=body | {"task": "token_embed"}).json()
    assert [(one["index"], one["object"]) for one in reply["data"]] == [(0, "pooling"), (1, "pooling")]
    found = [torch.tensor(one["data"]) for one in reply["data"]]
    torch.testing.assert_close(found, [query, page], atol=1e-4, rtol=0)
    assert reply["usage"]["prompt_tokens"] == len(query) + len(page)
    assert backend.requests[0].taps == ("embedding+l2",)


def test_every_encoding_holds_the_same_numbers(server):
    server.configure(ColorBackend())

    def ask(**fields):
        return server.http.post("/pooling", json={"input": ["rg", "b"], "task": "token_embed"} | fields)

    def decode(data, dtype):
        return torch.frombuffer(bytearray(data), dtype=dtype).view(-1, 8).tolist()

    wanted = [one["data"] for one in ask().json()["data"]]
    assert [len(rows) for rows in wanted] == [2, 1]
    encoded = ask(encoding_format="base64").json()["data"]
    assert [decode(base64.b64decode(one["data"]), torch.float32) for one in encoded] == wanted
    raw = ask(encoding_format="bytes", embed_dtype="float16")
    items = json.loads(raw.headers["metadata"])["data"]
    assert [decode(raw.content[one["start"] : one["end"]], torch.float16) for one in items] == wanted
    assert [one["shape"] for one in items] == [[2, 8], [1, 8]]
    assert ask(encoding_format="bytes_only", embed_dtype="float16").content == raw.content


def test_the_inputs_of_one_call_share_the_limit_on_its_reply(server):
    server.configure(max_reply_mb=1)
    assert server.http.post("/pooling", json={"input": ["a"] * 4, "task": "token_embed"}).status_code == 200
    assert server.backend.limits.max_feature_bytes == 250_000


def test_a_compact_default_tap_is_scaled_before_it_is_rounded(server):
    server.backend.info = replace(server.backend.info, default_taps=("final:all+l2+merge3+int8",))
    assert server.http.post("/pooling", json={"input": "a"}).status_code == 200
    assert server.backend.requests[0].taps == ("final:all+l2+merge3+int8",)


def test_a_retriever_ranks_by_maxsim(server, colqwen):
    backend, query, page = colqwen
    server.configure(backend)
    body = {"query": "a cat", "documents": {"content": [IMAGE]}}
    (result,) = server.http.post("/v1/rerank", json=body).json()["results"]
    assert result["relevance_score"] == pytest.approx((query @ page.T).amax(1).sum().item(), abs=1e-4)
    assert result["document"] == {"text": None, "multi_modal": [IMAGE]}


def test_a_dense_embedder_ranks_by_cosine(server, tmp_path):
    server.configure(ReferenceBackend(build("qwen3_vl", tmp_path / "Qwen3-VL-Embedding-2B", layers=1)))
    query, document = (
        server.http.post("/v1/embeddings", json={"input": text, "tap": f"embedding.{role}"}).json()["data"][0]
        for role, text in (("query", "a cat"), ("document", "a dog"))
    )
    (result,) = server.http.post("/rerank", json={"query": "a cat", "documents": ["a dog"]}).json()["results"]
    wanted = torch.tensor(query["embedding"]) @ torch.tensor(document["embedding"])
    assert result["relevance_score"] == pytest.approx(wanted.item(), abs=1e-5)


def test_a_reranker_gives_its_authors_scores_with_the_best_first(server, tmp_path):
    server.configure(ReferenceBackend(folder := scorers.qwen3_vl_reranker(tmp_path)))
    documents = ["an <image> of a dog", {"content": [IMAGE]}, "a rocket"]
    contents = [[documents[0]], [PAGE], [documents[2]]]
    wanted = [float(scorers.qwen3_vl_score(folder, ["a cat"], one, "Find pets.")) for one in contents]
    body = {"model": str(folder), "query": "a cat", "documents": documents, "instruction": "Find pets."}
    results = server.http.post("/v1/rerank", json=body).json()["results"]
    assert {one["index"]: one["relevance_score"] for one in results} == pytest.approx(
        dict(enumerate(wanted)), abs=1e-5
    )
    assert [one["index"] for one in results] == sorted(range(3), key=lambda index: -wanted[index])
    best = server.http.post("/v2/rerank", json=body | {"top_n": 1, "return_documents": False}).json()
    assert best["results"] == [{name: results[0][name] for name in ("index", "relevance_score")}]

    pair = [{"role": "system", "content": "Find pets."}, {"role": "query", "content": "a cat"}]
    pooled = server.http.post(
        "/pooling", json={"messages": [*pair, {"role": "document", "content": "a rocket"}]}
    )
    assert pooled.json()["data"][0]["data"] == pytest.approx(wanted[2:], abs=1e-5)
    assert "/v1/rerank" in error(server.http.post("/v1/embeddings", json={"input": "a"}))
    assert "gives scores" in error(server.http.post("/pooling", json={"input": "a", "task": "embed"}))


def test_a_named_score_is_never_scaled_to_length_one(server, tmp_path):
    folder, theirs, tokenizer = scorers.classifier("llama", tmp_path, labels=2)
    backend = ReferenceBackend(folder)
    backend.info = replace(backend.info, default_taps=("reward=score",))
    server.configure(backend)
    wanted = theirs(**tokenizer("a cat", return_tensors="pt")).logits[0].tolist()
    reply = server.http.post("/pooling", json={"input": "a cat"})
    assert reply.json()["data"][0]["data"] == pytest.approx(wanted, abs=1e-5)
    assert "/v1/rerank" in error(server.http.post("/v1/embeddings", json={"input": "a"}))
    assert "gives scores" in error(server.http.post("/pooling", json={"input": "a", "task": "embed"}))
    cut = {"input": "a", "tap": "x=score", "dimensions": 1}
    assert "has 2 dimensions" in error(server.http.post("/pooling", json=cut))


def test_what_cannot_be_ranked_is_refused(server):
    def rerank(**fields):
        return server.http.post("/v1/rerank", json={"query": "a", "documents": ["b"]} | fields)

    assert "needs a reranker or an embedding model" in error(rerank())
    assert "documents cannot be empty" in error(rerank(documents=[]))
    assert "max_tokens_per_doc" in error(rerank(max_tokens_per_doc=100))
    assert rerank(documents=["b"] * 257).status_code == 413
    assert not server.backend.requests
