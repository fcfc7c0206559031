"""The examples that need SmolVLM-256M. The tutorial runs one job, and the other pages share one engine."""

import os
import subprocess
import sys
from unittest import mock

import pytest

import vlmtap
from tests.docs.pages import ROOT, commands, run_block, run_page

pytestmark = pytest.mark.engine

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}
CAT = "examples/photos/cat.jpg"


@pytest.mark.full
def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_block("docs/tutorial.md", "ImageDraw")
    printed = ""
    for words in commands("docs/tutorial.md"):
        command, env = [sys.executable, "-m", "vlmtap", *words], os.environ | {"RAY_ADDRESS": "local"}
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        printed += done.stdout
    assert "Stored 32 rows" in printed and "h_29" in printed
    names = run_block("docs/tutorial.md", "LogisticRegression")
    assert names["features"].shape == (32, 30, 576)
    assert names["accuracy"][names["best"]] > 0.8


@pytest.fixture(scope="module")
def shared_engine():
    with vlmtap.load(MODEL, processor_args=ONE_TILE) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine, monkeypatch):
    """A page that loads the model gets the shared engine, and cannot close it."""

    def load(model, *, processor_args):
        assert (model, processor_args) == (MODEL, ONE_TILE)
        return shared_engine

    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(vlmtap, "load", load)
    monkeypatch.setattr(shared_engine, "close", mock.Mock())
    return shared_engine


def test_running_a_model_in_your_own_process(engine):
    names = run_page("docs/how-to/python.md")
    assert names["record"].features["h"].shape == (64, 576)
    assert [vector.norm().item() for vector in names["vectors"]] == pytest.approx([1] * 4)
    assert len(names["reply"].features["g"]) == len(names["reply"].output_token_ids) - 1 > 0
    engine.close.assert_called_once()


def test_looking_inside_the_model(engine):
    names = run_page("docs/how-to/questions.md")
    assert names["yes"] > 0.5 > names["no"] and -10 < names["score"] < 0
    assert names["record"].grid("a").shape == (9, 8, 8)


def test_editing_activations(engine):
    steered = run_page("docs/how-to/edits.md")["steered"]
    assert steered.output_text != engine.extract(CAT, max_new_tokens=20).output_text


def test_ablating_heads_and_blocking_attention(engine):
    names = run_page("docs/how-to/circuits.md")
    assert names["plain"] not in (names["without_head"], names["patched"])
    assert names["without_image"] < names["plain"]
    heads, _, keys = names["weights"].shape
    assert (heads, keys) == (9, len(names["record"].prompt_token_ids))
    assert (names["weights"][:, -1] == 0).all(0).sum() == 64


def test_a_prefill_stays_open(engine):
    record = run_page("docs/reference/prompts.md", engine=engine, cat=CAT)["record"]
    without = engine.extract(CAT, system="Answer in one word.", prompt="What is this?")
    length = len(without.prompt_token_ids)
    assert record.prompt_token_ids[:length] == without.prompt_token_ids
    assert 0 < len(record.prompt_token_ids) - length <= 3  # Three words, and no end of turn.


def test_embeddings_as_input(engine):
    record = run_page("docs/reference/models.md", vlmtap=vlmtap, engine=engine, cat=CAT)["record"]
    assert record.prompt_token_ids == engine.extract(CAT, prompt="What colour is it?").prompt_token_ids
