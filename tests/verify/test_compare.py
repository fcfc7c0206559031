from dataclasses import replace

import pytest
import torch

from tests.tiny import build, picture
from tests.verify.asking import CATALOG, ask
from vlmtap.types.messages import build_prompt
from vlmtap.types.request import Request
from vlmtap.types.settings import PromptSettings
from vlmtap.verify import Reference
from vlmtap.verify.checks import check_record, default_taps
from vlmtap.verify.compare import compare, comparison_table

IMAGE = picture(100, 80)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return str(build("llava_siglip", tmp_path_factory.mktemp("llava")))


@pytest.fixture
def record(reference_of):
    return ask(reference_of("llama"), "rows=layer.1:all", "one=final", "null=final:image:mean", forced=[4, 5])


def problems(verdicts):
    return {verdict.name: verdict.problem for verdict in verdicts if not verdict.ok}


def with_rows(record, rows):
    return replace(record, features=record.features | {"rows": rows})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_rounding_passes_and_a_layer_that_is_off_by_one_fails(checkpoint, dtype):
    catalog = replace(CATALOG, dtype=dtype)
    taps = (*default_taps(catalog), "next=layer.2:all")
    request = Request("row", build_prompt(PromptSettings(), 1), (IMAGE,), taps)
    # Another attention kernel stands in for the engine: the same model, rounded differently.
    engine = Reference(checkpoint, dtype)
    engine.model.set_attn_implementation("eager")
    record = engine.extract(request, catalog.bind(taps), [4, 5, 6])
    record.features["layer_1_all"] = record.features["next"]

    verdicts = check_record(record, request, catalog, lambda dtype: Reference(checkpoint, dtype))
    assert problems(verdicts) == {"layer.1:all": "values differ"}
    assert verdicts[-1].largest_error > 0
    assert [line[0] for line in comparison_table(verdicts)[1:] if line[-1] != "ok"] == ["layer.1:all"]


def test_default_taps_are_those_that_the_model_has():
    assert {"vision.3", "projector", "layer.1.q:all", "final:last_step"} <= set(default_taps(CATALOG))
    points = {name: point for name, point in CATALOG.points.items() if point.per_token}
    text_only = replace(CATALOG, points=points, block_counts={"layer": 1})
    assert all(bound.point.per_token for bound in text_only.bind(default_taps(text_only)))


def test_one_wrong_row_fails_beside_a_huge_one(record):
    rows = record.features["rows"].clone()
    rows[0] *= 1e6
    wrong = rows.clone()
    wrong[5] *= 1.01
    verdicts = compare(with_rows(record, wrong), with_rows(record, rows), "float32")
    assert problems(verdicts) == {"layer.1:all": "values differ"}


def test_one_noisy_row_in_transformers_does_not_excuse_all_the_others(record):
    rows = record.features["rows"]
    noisy = rows.clone()
    noisy[3] *= 1.5
    assert problems(compare(with_rows(record, rows * 1.2), record, "bfloat16", with_rows(record, noisy)))


def test_an_overflow_in_transformers_excuses_nothing(record):
    rows = record.features["rows"]
    assert problems(
        compare(with_rows(record, rows * 2), record, "float16", with_rows(record, rows * torch.inf))
    )


@pytest.mark.parametrize(
    "spoil, problem",
    [
        (lambda r: with_rows(r, r.features["rows"][1:]), "expected shape"),
        (lambda r: with_rows(r, None), "expected shape"),
        (lambda r: with_rows(r, r.features["rows"] * torch.nan), "not finite"),
        (lambda r: replace(r, positions={"rows": r.positions["rows"] + 1}), "positions differ"),
        (lambda r: replace(r, features={name: r.features[name] for name in ("rows", "one")}), "missing"),
        (lambda r: replace(r, prompt_token_ids=r.prompt_token_ids[1:]), "token 0 is"),
        (lambda r: replace(r, output_token_ids=[4]), "expected 2 tokens"),
    ],
)
def test_a_record_of_the_wrong_form_fails(record, spoil, problem):
    verdicts = compare(spoil(record), record, "float32")
    [found] = problems(verdicts).values()
    assert problem in found
    assert f"MISMATCH: {found}" in [line[-1] for line in comparison_table(verdicts)]
