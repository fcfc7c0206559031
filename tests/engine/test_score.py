"""The point `score` and adapted retrievers in an engine, against transformers and sentence-transformers."""

import base64
import json
import subprocess
import sys

import httpx
import pytest
import torch

import vlmtap
from tests.deployments.fakes import png
from tests.engine.harness import TOLERANCE, ask, running_engine
from tests.engine.serving import serving
from tests.tiny import picture
from tests.tiny.retrievers import QWEN_PAGE, add_adapter, retriever, token_vectors
from tests.tiny.scorers import classifier, cross_encoder, qwen3_vl_reranker, qwen3_vl_score
from vlmtap.cli import main
from vlmtap.types.request import Request
from vlmtap.types.score import pair_prompt
from vlmtap.types.settings import DEFAULT_PROMPT

pytestmark = pytest.mark.engine

PAGE, PHOTO = picture(120, 90, seed=1), picture(70, 100, seed=2)
QUERY, DOCUMENT = "A red {cat}", "It is a dog"


def assert_close(got, expected):
    expected = torch.as_tensor(expected).detach().reshape(got.shape)
    torch.testing.assert_close(got, expected, atol=TOLERANCE, rtol=0)


def pair(row_id, query, document, *images, **counts):
    return Request(row_id, pair_prompt(query, document, **counts), images, ("score",))


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.full)])
def test_qwen3_vl_reranker(ranks, tmp_path):
    folder = qwen3_vl_reranker(tmp_path)
    with running_engine(folder, taps=[], tensor_parallel=ranks) as model:
        assert model.plan.info.default_taps == ("score",)
        records = model.extract(
            ask(["score"], PAGE, prompt=QUERY),
            pair("texts", QUERY, DOCUMENT),
            pair("images", "", DOCUMENT, PHOTO, PAGE, query_images=1, document_images=1),
        )
    sides = [([QUERY], [PAGE]), ([QUERY], [DOCUMENT]), ([PHOTO], [PAGE, DOCUMENT])]
    for record, (query, document) in zip(records, sides, strict=True):
        assert_close(record.features["score"], qwen3_vl_score(folder, query, document))


@pytest.mark.full
def test_the_service_reranks_texts_and_images(tmp_path):
    folder = qwen3_vl_reranker(tmp_path)
    page = {"url": "data:image/png;base64," + base64.b64encode(png(PAGE)).decode()}
    documents = [DOCUMENT, {"content": [{"type": "image_url", "image_url": page}]}, "A rocket"]
    with serving(folder, "--dtype", "float32") as url:
        reply = httpx.post(f"{url}/v1/rerank", json={"query": QUERY, "documents": documents}, timeout=120)
    assert reply.status_code == 200, reply.text
    wanted = [float(qwen3_vl_score(folder, [QUERY], [one])) for one in (DOCUMENT, PAGE, "A rocket")]
    scores = {one["index"]: one["relevance_score"] for one in reply.json()["results"]}
    assert scores == pytest.approx(dict(enumerate(wanted)), abs=TOLERANCE)
    assert list(scores.values()) == sorted(scores.values(), reverse=True)


@pytest.mark.full
def test_a_reward_model(tmp_path):
    folder, theirs, tokenizer = classifier("llama", tmp_path, labels=2, pads_with_end=True)
    turns = [{"role": "user", "content": QUERY}, {"role": "assistant", "content": DOCUMENT}]
    padded = [*tokenizer(QUERY)["input_ids"], theirs.config.pad_token_id]
    with running_engine(folder) as model:
        chat, ids = model.extract(
            ask(["score"], prompt=QUERY, answer=DOCUMENT), Request("ids", padded, taps=("score",))
        )
    assert_close(
        chat.features["score"], theirs(**tokenizer.apply_chat_template(turns, return_tensors="pt")).logits
    )
    assert_close(ids.features["score"], theirs(torch.tensor([padded])).logits)


@pytest.mark.full
def test_a_cross_encoder_through_a_job(tmp_path):
    folder, theirs = cross_encoder(classifier("qwen3", tmp_path)[0], tmp_path / "saved")
    documents = {"dog": DOCUMENT, "cat": "It is a cat"}
    rows = [
        {"id": name, "messages": [{"role": "query", "content": QUERY}, {"role": "document", "content": text}]}
        for name, text in documents.items()
    ]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = ["extract", tmp_path / "pairs.jsonl", tmp_path / "store", "--model", folder]
    done = subprocess.run(
        [sys.executable, "-m", "vlmtap", *map(str, arguments)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    scores = {record.id: record.features["score"] for record in vlmtap.open(tmp_path / "store")}
    assert scores.keys() == documents.keys()
    for name, text in documents.items():
        assert_close(scores[name], theirs.predict((QUERY, text)))


@pytest.mark.full
@pytest.mark.parametrize(("family", "architecture"), [("qwen3_vl", "ColQwen3"), ("qwen3_5", "ColQwen3_5")])
def test_an_adapter_on_a_retriever(family, architecture, tmp_path):
    theirs = retriever(family, architecture, tmp_path / "base")
    add_adapter(theirs[0], tmp_path / "base", tmp_path / "adapter")
    with running_engine(tmp_path / "adapter") as model:
        page, query = model.extract(
            ask(["embedding"], PAGE, prompt=DEFAULT_PROMPT), ask(["embedding"], prompt=QUERY, id="query")
        )
    assert_close(
        page.features["embedding"], token_vectors(*theirs, f"{QWEN_PAGE}<|im_end|><|endoftext|>", PAGE)
    )
    assert_close(query.features["embedding"], token_vectors(*theirs, QUERY + "<|endoftext|>" * 10))


@pytest.mark.full
def test_verify_says_that_it_does_not_check_a_retrievers_merge(tmp_path, capfd):
    model, _ = retriever("qwen3_vl", "ColQwen3", tmp_path / "base")
    add_adapter(model, tmp_path / "base", tmp_path / "adapter")
    (page := tmp_path / "page.png").write_bytes(png(PAGE))
    assert main(["verify", "--model", str(tmp_path / "adapter"), "--tap", "embedding", str(page)]) == 0
    assert "the merge is not checked" in capfd.readouterr().err
