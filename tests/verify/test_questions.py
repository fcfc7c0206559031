"""How top-k columns, heads, scores and edits are judged. transformers also stands in for the engine."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.tiny import build
from tests.verify.test_compare import problems
from vlmtap.actors.planning.plan import plan_engine
from vlmtap.cli import main
from vlmtap.types.request import Request
from vlmtap.types.settings import EngineSettings
from vlmtap.verify import Reference
from vlmtap.verify.checks import check_record, with_head_inputs
from vlmtap.verify.compare import compare

PROMPT = list(range(40, 60))


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """The head's latents are a row's first 8 columns above 0.5, and 8 more that are always zero."""
    folder = tmp_path_factory.mktemp("questions")
    weight = torch.eye(256, 16) * (torch.arange(16) < 8)
    sae = {"w_enc": weight, "b_enc": torch.zeros(16), "threshold": torch.full([16], 0.5)}
    save_file(sae, folder / "sae.safetensors")
    model = str(build("llama", folder / "model", layers=2))
    return EngineSettings(model=model, heads={"h": folder / "sae.safetensors"})


@pytest.fixture(scope="module")
def catalog(settings):
    return plan_engine(settings, None, generate=False, gpu=False).info.catalog


@pytest.fixture(scope="module")
def reference(settings):
    return Reference(settings.model, "float32", heads=settings.heads)


@pytest.fixture
def run(catalog, reference):
    """Gives a right record, and what finds its problems once a test has changed it."""

    def run(tap):
        request = Request("row", PROMPT, (), with_head_inputs([f"x={tap}"], catalog))
        record = reference.extract(request, catalog.bind(request.taps))
        return record, lambda: list(
            problems(check_record(record, request, catalog, lambda _: reference)).values()
        )

    return run


@pytest.mark.parametrize("tap", ["layer.0:all+norm+logits+top5", "final+logits+top9+cols[4,0,2]+softmax"])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda columns: columns + 1,
        lambda columns: columns.flip(-1),
        lambda columns: columns + 10**6,
        lambda columns: -columns,
        lambda columns: columns[..., 1:],
        lambda columns: None,
    ],
)
def test_right_values_in_wrong_columns_fail(run, tap, spoil):
    record, found = run(tap)
    assert found() == []
    record.indices["x"] = spoil(record.indices["x"])
    assert found() == ["indices differ"]


def test_a_tie_may_go_either_way_but_no_column_counts_twice(run):
    record, found = run("layer.0:all+head[h]+top10")
    columns = record.indices["x"]
    assert not record.features["x"][:, -2:].any()
    columns[:, -2:] = torch.tensor([15, 14])
    assert found() == []
    columns[3, -1] = 15
    assert found() == ["indices differ"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_columns_that_rounding_swaps_pass_and_others_fail(settings, catalog, reference, dtype):
    catalog = replace(catalog, dtype=dtype)
    request = Request("row", PROMPT, (), ("x=layer.1:all+norm+logits+top40",))
    engine = Reference(settings.model, dtype)
    engine.model.set_attn_implementation("eager")
    record, exact = (one.extract(request, catalog.bind(request.taps)) for one in (engine, reference))
    assert not torch.equal(record.indices["x"], exact.indices["x"])
    assert not problems(
        check_record(record, request, catalog, lambda dtype: Reference(settings.model, dtype))
    )
    record.indices["x"][7] = record.indices["x"][8]
    assert problems(check_record(record, request, catalog, lambda dtype: Reference(settings.model, dtype)))


def test_a_latent_that_rounding_takes_over_its_threshold_passes(settings, catalog, tmp_path):
    request = Request("row", PROMPT, (), with_head_inputs(["x=layer.0+head[h]"], catalog))
    record = Reference(settings.model, "float32", heads=settings.heads).extract(
        request, catalog.bind(request.taps)
    )
    row = record.features["head_input_0"]
    latent = int(row[:8].argmax())
    sae = {"w_enc": torch.eye(256, 16), "b_enc": torch.zeros(16), "threshold": row[latent].repeat(16)}
    save_file(sae, tmp_path / "sae.safetensors")
    reference = Reference(settings.model, "float32", heads={"h": tmp_path})
    row[latent] *= 1 + 1e-6
    record.features["x"] = row[:16] * (row[:16] > sae["threshold"])
    assert problems(compare(record, reference.extract(request, catalog.bind(request.taps)), "float32"))
    assert not problems(check_record(record, request, catalog, lambda _: reference))


@pytest.mark.parametrize("ending", ["+half", "+int8", "+bits", "+l2+merge3", "+head[h]+merge2+int8"])
def test_a_merged_or_rounded_tap_fails_if_it_or_its_input_is_wrong(run, ending):
    record, found = run(f"layer.0:all{ending}")
    assert found() == []
    record.features["x"] = -record.features["x"]
    assert found() == ["values differ"]
    record.features = {name: rows if name == "x" else -rows for name, rows in record.features.items()}
    assert "values differ" in found()


def test_a_head_on_wrong_rows_fails_and_so_does_a_wrong_head(run):
    record, found = run("layer.0:all+head[h]")
    record.features["x"] *= 1.01
    assert found() == ["values differ"]
    record.features["head_input_0"] *= 1.01
    assert "values differ" in found()


def test_a_log_probability_near_zero_is_judged_in_nats(run):
    record, _ = run("logprob:all")

    def scored(score):
        return replace(record, features={"x": torch.full_like(record.features["x"], score)})

    assert not problems(compare(scored(-2e-6), scored(-1e-6), "float32"))
    assert problems(compare(scored(-2e-3), scored(-1e-3), "float32"))


@pytest.mark.parametrize(("edits_too", "status"), [(True, 0), (False, 1)])
def test_verify_fails_an_engine_that_skips_an_edit(
    settings, catalog, reference, tmp_path, monkeypatch, capfd, edits_too, status
):
    class Engine:
        def __init__(self, plan):
            pass

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        def extract(self, request):
            edits = catalog.bind_edits(request.edit_settings.edits * edits_too, request.edit_settings.tensors)
            return reference.extract(request, catalog.bind(request.taps), edits=edits)

    monkeypatch.setattr("vlmtap.local.thread.EngineThread", Engine)
    np.save(tmp_path / "T.npy", np.ones(256))
    flags = [
        "--edit",
        "layer.0+add[T]",
        "--tensor",
        f"T={tmp_path}/T.npy",
        "--head",
        f"h={settings.heads['h']}",
    ]
    assert (
        main(["verify", "--model", settings.model, "-v", "--tap", "layer.1:all+head[h]+top3", *flags])
        == status
    )
    assert [line.split()[0] for line in capfd.readouterr().out.splitlines() if "MISMATCH" in line] == [
        "layer.1:all"
    ] * status


@pytest.mark.engine
@pytest.mark.full
@pytest.mark.parametrize("command", ["verify", "doctor"])
def test_an_engine_passes_with_a_head_and_an_edit(settings, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    np.save("T.npy", np.ones(256))
    taps = ["layer.1:all+head[h]+top10", "layer.0:all+norm+logits+top5", "logprob:all", "layer.1.attention"]
    flags = ["--edit", "layer.0+add[T]", "--tensor", "T=T.npy", "--head", f"h={settings.heads['h']}"]
    assert main([command, "--model", settings.model, *(f"--tap={tap}" for tap in taps), *flags]) == 0
