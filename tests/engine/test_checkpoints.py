"""Tarsier and converted checkpoints in a real engine, against plain-torch passes of the published models."""

from dataclasses import replace

import pytest
import torch

from tests import tiny
from tests.actors.checkpoints import adapters, cases
from tests.actors.checkpoints.cases import IMAGES, QUESTION
from tests.engine.harness import TOLERANCE, ask, assert_same, running_engine
from vlmtap.types.request import Embeddings, Message
from vlmtap.verify import Reference

pytestmark = pytest.mark.engine

TAPS = {"vision.1": "vision", "projector": "projector", "layer.1": "layer", "final": "final"}
DECODER_POINTS = ("layer.1", "final")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLMTAP_CACHE", str(tmp_path / "cache"))


def question(image, points=TAPS):
    return ask([f"{TAPS[point]}={point}:all" for point in points], image, prompt=QUESTION)


def assert_matches(record, expected, points=TAPS):
    assert len(record.prompt_token_ids) == expected.tokens
    rows = {TAPS[point]: expected.rows[point] for point in points}
    torch.testing.assert_close(record.features, rows, atol=TOLERANCE, rtol=0)


def check_pixels(engine, reference):
    for image, record in zip(IMAGES, engine.extract(*map(question, IMAGES)), strict=True):
        assert_matches(record, reference(image, QUESTION))


def check_embeddings(engine, reference):
    expected = reference(IMAGES[1], QUESTION)
    before = Embeddings(expected.tower_features, "before_projector")
    after = Embeddings(expected.image_embeds, "after_projector")
    points = ("projector", *DECODER_POINTS)
    records = engine.extract(question(before, points), question(after, DECODER_POINTS))
    assert_matches(records[0], expected, points)
    assert_matches(records[1], expected, DECODER_POINTS)


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        pytest.param({}, {"tensor_parallel": 2}, id="clip-two-ranks"),
        pytest.param(
            {"kind": "siglip", "layers": [-2, 1]},
            {"pipeline_parallel": 2},
            id="siglip-two-layers-two-stages",
            marks=pytest.mark.full,
        ),
    ],
)
def test_tarsier(options, ranks, tmp_path):
    settings, reference = cases.tarsier(tmp_path, **options)
    with running_engine(**settings, **ranks) as engine:
        check_embeddings(engine, reference)
        engine.assert_feeds_back(question(IMAGES[2], DECODER_POINTS))
        check_pixels(engine, reference)


def test_original_llava(tmp_path):
    settings, reference = cases.original_llava(tmp_path)
    with running_engine(**settings) as engine:
        check_pixels(engine, reference)


@pytest.mark.full
def test_original_llava_with_anyres(tmp_path):
    settings, reference = cases.original_llava(tmp_path, anyres=True)
    with running_engine(**settings) as engine:
        check_pixels(engine, reference)


@pytest.mark.full
def test_original_internvl(tmp_path):
    settings, reference = cases.original_internvl(tmp_path, internlm2=True)
    with running_engine(**settings) as engine:
        check_pixels(engine, reference)


@pytest.mark.full
def test_a_tower_joined_to_a_language_model(tmp_path):
    settings, reference = cases.joined(tmp_path)
    with running_engine(**settings) as engine:
        check_pixels(engine, reference)
        check_embeddings(engine, reference)

        expected = reference(IMAGES[1], QUESTION, "A cat", "Is it red?")
        request = question(Embeddings(expected.tower_features, "before_projector"), DECODER_POINTS)
        turns = (*request.prompt, Message("assistant", ("A cat",)), Message("user", ("Is it red?",)))
        assert_matches(engine.extract(replace(request, prompt=turns))[0], expected, DECODER_POINTS)


def test_an_adapter_matches_peft_unmerged(tmp_path):
    model = tiny.build("llava_next", tmp_path / "model", tie_word_embeddings=True)
    targets = ["q_proj", "fc1", "down_proj", "linear_1", "embed_tokens"]
    adapters.train(
        model, tmp_path / "adapter", target_modules=targets, modules_to_save=["linear_2", "lm_head"]
    )
    taps = [f"{name}={point}:all" for point, name in TAPS.items()]
    request = ask([*taps, "logits=final:last+logits"], IMAGES[1], max_new_tokens=3)
    with running_engine(tmp_path / "adapter") as engine:
        plan, (record,) = engine.plan, engine.extract(request)
    reference = Reference(plan.checkpoint, "float32", identity=plan.info.identity)
    assert_same(record, reference.extract(request, plan.info.catalog.bind(request.taps)))
