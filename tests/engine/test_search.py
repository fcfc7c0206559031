"""`vlmtap search` with an engine of its own, on a store that a real job wrote."""

import json
import subprocess
import sys
from pathlib import Path

import PIL.Image
import pytest
import torch

import vlmtap
from tests.engine.harness import ask, reference_for
from tests.engine.test_whole_job import bind
from tests.tiny import build, picture
from tests.tiny.scorers import qwen3_vl_reranker, qwen3_vl_score
from vlmtap.deployments.cluster import connect

pytestmark = [pytest.mark.engine, pytest.mark.full]

TAPS = ["last=final:last", "mean=layer.1:all:mean", "small=layer.1:image+l2+merge2+int8"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    model = str(build("llava", folder))
    (folder / "photos").mkdir()
    for number in range(4):
        PIL.Image.fromarray(picture(60 + 90 * number, 200, number)).save(folder / f"photos/{number}.png")
    with connect(new=True):
        vlmtap.extract(
            folder / "photos", folder / "store", model=model, taps=TAPS, prompt="Why?", dtype="float32"
        )
    return folder


def run_search(folder, *flags):
    command = [Path(sys.executable).with_name("vlmtap"), "search", "store", *flags]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def search(folder, *flags):
    return {id: float(cosine) for _, cosine, id in map(str.split, run_search(folder, *flags)[1:])}


def cosines(store, column, query):
    ids, vectors = store.matrix(column)
    found = torch.cosine_similarity(vectors, query[None]).tolist()
    return pytest.approx(dict(zip(ids, found, strict=True)), abs=2e-4)


def test_a_stored_image_finds_itself(folder):
    sheet = ["--sheet", "sheet.png", "--image-root", "photos"]
    hits = search(folder, "--image", "photos/2.png", "--column", "last", *sheet)
    store = vlmtap.open(folder / "store")
    assert hits["2.png"] == 1 and hits == cosines(store, "last", store["2.png"].features["last"])
    assert PIL.Image.open(folder / "sheet.png").width > 5 * 192


def test_a_text_is_embedded_as_transformers_would(folder):
    store = vlmtap.open(folder / "store")
    model = store.settings["model"]
    taps = TAPS[:2]
    query = (
        reference_for(model).extract(ask(taps, prompt="What is this?"), bind(model, taps)).features["mean"]
    )
    assert search(folder, "--text", "What is this?", "--column", "mean") == cosines(store, "mean", query)


def test_compact_hits_are_reranked_and_drawn(folder):
    reranker = qwen3_vl_reranker(folder)
    queries = ["--image", "photos/1.png", "--image", "photos/2.png", "--text", "Why?"]
    flags = ["--rerank", reranker, "--sheet", "marked.png", "--image-root", "photos", "--json"]
    lines = run_search(folder, "--column", "small", *queries, *flags)
    pictures = {f"{number}.png": picture(60 + 90 * number, 200, number) for number in range(4)}
    for name, line in zip(("1.png", "2.png"), lines, strict=True):
        hits = json.loads(line)["hits"]
        assert max(hits, key=lambda hit: hit["maxsim"])["id"] == name
        scores = {
            row_id: qwen3_vl_score(reranker, [pictures[name], "Why?"], [pixels]).item()
            for row_id, pixels in pictures.items()
        }
        assert {hit["id"]: hit["rerank"] for hit in hits} == pytest.approx(scores, abs=1e-4)
        assert [hit["rerank"] for hit in hits] == sorted((hit["rerank"] for hit in hits), reverse=True)
    assert PIL.Image.open(folder / "marked.png").height > 2 * 192
