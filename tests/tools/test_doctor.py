"""The doctor's report and verdicts. tests/engine/test_gpu_paths.py runs it on engines."""

import json
import platform

import pytest

from tests.tiny import build
from vlmtap.actors.engine.self_test import Difference
from vlmtap.actors.protocol import RankReport
from vlmtap.cli import doctor, main
from vlmtap.errors import VlmtapError
from vlmtap.tools.doctor.checks import Check, CheckResults
from vlmtap.types.distance import RowErrors

LIMITS = RowErrors(0.1, 0.5)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(build("llama", tmp_path_factory.mktemp("secret-project"), layers=2))


@pytest.fixture
def run(model, tmp_path, monkeypatch, capfd):
    def run(findings, *flags):
        monkeypatch.setattr(doctor, "_examine", lambda plan: findings)
        status = main(["doctor", "--model", model, "--report", str(tmp_path / "report"), "-v", *flags])
        return status, capfd.readouterr().out, (tmp_path / "report").read_text()

    return run


@pytest.mark.parametrize(
    ("errors", "status"), [(RowErrors(0.1, 0.5), 0), (RowErrors(0.2, 0.3), 1), (RowErrors(0.0, 0.6), 1)]
)
def test_a_difference_fails(run, errors, status):
    differences = [
        Difference("embed:all", RowErrors(0, 0.4), LIMITS),
        Difference("final:all", errors, LIMITS),
    ]
    rank = RankReport("A card", 9_000_000_000, 8_000_000_000, 8192, [1, 2], {"engine/hooks.py:7": 3})
    got, printed, report = run(CheckResults([Check("a long prefill", differences)], [rank]))
    assert (got, json.loads(report)["ok"], "DIFFERENT" in printed) == (status, not status, bool(status))
    assert "final:all" in printed
    assert "a peak of 9.00GB for a budget of 8.00GB, which is OVER it" in printed
    assert "waited for the GPU 3 times at engine/hooks.py:7" in printed


def test_the_report_names_nothing_of_the_users(run, model):
    error = f"OSError: {model}/x, '/home/ann/y', s3://ann/z, hf_ann on {platform.node()} (10.1.2.3): 3/4 full"
    flags = ["--engine-arg", "hf_token=hf_ann", "--engine-arg", "max_num_seqs=3"]
    status, printed, report = run(CheckResults([Check("the engine's start", error=error)]), *flags)
    assert status == 1
    assert error in printed
    assert [word for word in ("secret", "ann", "10.1.2.3", f" {platform.node()} ") if word in report] == []
    assert "3/4 full" in report
    assert json.loads(report)["engine_args"]["max_num_seqs"] == 3


def test_the_doctor_compiles_on_a_cpu_unless_told_not_to(run):
    def compiled(*flags):
        return json.loads(run(CheckResults([]), "--tap", "layer.0", *flags)[2])["extent"]["compiled_points"]

    assert (compiled(), compiled("--engine-arg", "enforce_eager=true")) == (["layer.0"], None)


@pytest.mark.parametrize(("gpu", "flags"), [(True, []), (False, ["--engine-arg", "enforce_eager=false"])])
def test_verify_compiles_its_default_taps_wherever_a_job_would(model, gpu, flags, monkeypatch, capfd):
    def say_points(plan):
        raise VlmtapError(plan.load_scope.compiled_points)

    monkeypatch.setattr("vlmtap.local.thread.EngineThread", say_points)
    monkeypatch.setattr("vlmtap.actors.planning.hardware.machine_has_gpus", lambda: gpu)
    main(["verify", "--model", model, "-v", *flags])
    assert "'final', 'layer.0', 'layer.0.attention', 'layer.0.attn'" in capfd.readouterr().err
