"""What a GPU's engine does and a CPU's can imitate, and the checks that would find a fault in it."""

import json

import pytest

from tests.engine.harness import ask, running_engine
from tests.engine.questions import TENSORS
from tests.tiny import build, picture
from vlmtap.actors.engine.self_test import check_first_request
from vlmtap.cli import main
from vlmtap.errors import CaptureError, UnavailableError
from vlmtap.tools.doctor.checks import run_checks
from vlmtap.tools.doctor.report import check_table
from vlmtap.types.settings import EditSettings

pytestmark = pytest.mark.engine

COMPILED = {"enforce_eager": False, "max_num_batched_tokens": 1280, "max_model_len": 1536}
TAPS = ["embed:all", "layer.1:all", "layer.1.mlp_act:all", "layer.0.k:all", "final:all", "vision.1"]
TAPS += ["layer.1.attention", "logprob:all"]
CASES = [
    "a long prefill",
    "a padded short prefill",
    "a decode of three requests",
    "two images together",
    "an image alone",
]


@pytest.fixture(scope="module", autouse=True)
def compile_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.mktemp("compiled")))
        yield


def check_parity(running, taps):
    """Says for each rank whether its graph was compiled or loaded."""
    new_tokens = 4 * running.plan.info.can_generate
    for seed in (0, 2):
        images = [picture(60, 80, seed), picture(60, 80, seed + 1)]
        running.check(ask(taps, *images, max_new_tokens=new_tokens))
        running.check(*(ask(taps, prompt="Why? " * (seed + n), max_new_tokens=new_tokens) for n in range(3)))
        edits = [["embed:2..+scale[-1]"], [], ["embed:generated+add[T]"]]
        running.check(*(ask(taps, edits=own, tensors=TENSORS, max_new_tokens=new_tokens) for own in edits))
    ranks = running.stats()["ranks"]
    assert all(rank["replays"] and rank["most_images"] == 2 for rank in ranks)
    return {(rank["graphs_compiled"], rank["graphs_loaded"]) for rank in ranks}


@pytest.fixture(scope="class")
def qwen(tmp_path_factory):
    model = build("qwen3_vl", tmp_path_factory.mktemp("qwen"), layers=2)
    with running_engine(
        model, gpu_paths=True, edit_settings=EditSettings(), taps=TAPS, engine_args=COMPILED
    ) as running:
        yield running


class TestOneEngine:
    def test_padded_replays_and_batched_towers_match_transformers(self, qwen):
        assert check_parity(qwen, TAPS) == {(1, 0)}

    def test_the_doctor_finds_no_fault_in_a_sound_engine(self, qwen):
        findings = qwen.run(run_checks(qwen.engine))
        assert [(check.name, check.ok) for check in findings.checks] == [(name, True) for name in CASES]
        assert [len(check.differences) for check in findings.checks] == [14, 7, 21, 16, 8]
        assert 0 < findings.ranks[0].peak_bytes < findings.ranks[0].budget_bytes

    @pytest.mark.parametrize(("how", "verdict"), [("detached", "not finite"), ("shifted", "")])
    def test_a_broken_buffer_fails_the_doctor_and_the_first_request(self, qwen, how, verdict):
        qwen.on_ranks("break_buffer", "layer.0.k", how)
        try:
            findings = qwen.run(run_checks(qwen.engine))
            with pytest.raises(CaptureError, match=rf"layer\.0\.k.*{verdict}"):
                qwen.run(check_first_request(qwen.engine))
        finally:
            qwen.on_ranks("break_buffer", "layer.0.k", "mended")
        assert not any(check.ok for check in findings.checks)
        assert all("layer.0.k" in " ".join(line) for line in check_table(findings)[1:])

    def test_a_rehearsal_leaves_the_graphs_in_use(self, qwen):
        qwen.run(check_first_request(qwen.engine))
        before = qwen.stats()["ranks"][0]["replays"]
        qwen.check(ask(TAPS, prompt="Again?"))
        assert qwen.stats()["ranks"][0]["replays"] > before

    def test_an_engine_that_dies_says_why(self, qwen):
        qwen.on_ranks("fail_next_step")
        with pytest.raises(UnavailableError, match=r"the engine died: ArithmeticError: a kernel failed$"):
            qwen.extract(ask(TAPS))


@pytest.mark.full
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("family", "taps"), [("llava", TAPS), ("qwen3_vl", ["embed:all", "layer.2:all"])])
def test_compiled_piecewise_and_from_a_warm_cache(family, taps, ranks, tmp_path):
    model, starts = build(family, tmp_path), []
    for _ in range(2):
        with running_engine(
            model,
            gpu_paths=True,
            edit_settings=EditSettings(),
            taps=taps,
            tensor_parallel=ranks,
            engine_args=COMPILED,
        ) as running:
            starts.append(check_parity(running, taps))
    assert starts == [{(1, 0)}, {(0, 1)}]


@pytest.mark.full
def test_the_doctor_command(tmp_path, capfd):
    model, report = build("llava", tmp_path / "private-name", layers=2), tmp_path / "report.json"
    assert main(["doctor", "--model", str(model), "--report", str(report)]) == 0
    printed = capfd.readouterr()
    assert "CPU, compiled" in printed.err
    assert "Not checked: CUDA graphs" in printed.out
    assert [check["name"] for check in json.loads(report.read_text())["checks"]] == CASES
    assert "private-name" not in report.read_text()
