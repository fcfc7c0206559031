"""Models that have no family file."""

import json
import shutil
from types import SimpleNamespace

import psutil
import pytest
from safetensors.torch import load_file, save_file

from tests.engine.harness import ask, assert_same, reference_for, running_engine
from tests.tiny import build, picture
from vlmtap.actors.engine.first_use_check import verify_on_first_use
from vlmtap.errors import BadRequestError, CaptureError, UsageError

pytestmark = pytest.mark.engine

TAPS = ["embed:all", "layer.*:all", "final:all", "final:image:mean"]


@pytest.fixture(autouse=True)
def passes(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("VLMTAP_CACHE", str(cache := tmp_path_factory.mktemp("cache")))
    return lambda: list(cache.glob("verified/*"))


def test_a_model_that_differs_from_transformers_is_refused_whatever_the_flags(tmp_path, passes):
    config = json.loads((file := build("granite", tmp_path) / "config.json").read_text())
    config["rope_parameters"]["partial_rotary_factor"] = 0.5  # Only vLLM's Granite reads it.
    file.write_text(json.dumps(config))
    with (
        pytest.raises(UsageError, match=r"differently from transformers \(layer.0:all: values differ"),
        running_engine(tmp_path, unverified=True),
    ):
        pass
    assert not passes()


@pytest.mark.full
def test_a_vision_model_gets_decoder_taps(tmp_path):
    known = build("internvl_hf", tmp_path / "known")
    # vLLM runs the same weights under a name that no family claims.
    unknown = shutil.copytree(known, tmp_path / "unknown")
    config = json.loads((known / "config.json").read_text())
    (unknown / "config.json").write_text(
        json.dumps(config | {"architectures": ["InternS1ForConditionalGeneration"]})
    )
    request = ask(TAPS, picture(230, 70), max_new_tokens=3)
    with running_engine(unknown, unverified=True) as running:
        expected = reference_for(str(known)).extract(request, running.plan.info.catalog.bind(TAPS))
        for _ in range(2):
            assert_same(running.extract(request)[0], expected)
        with pytest.raises(BadRequestError, match="no family file"):
            running.extract(ask(["projector"], picture(9, 9)))


@pytest.mark.full
def test_a_decoder_that_adds_its_own_residual_is_verified_once(tmp_path, passes, monkeypatch):
    with running_engine(build("granite", tmp_path)) as running:
        running.check(ask(TAPS, max_new_tokens=3))
        (marker,) = passes()
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1))
        running.run(verify_on_first_use(running.engine))
        marker.unlink()
        with pytest.raises(UsageError, match=r"GB of memory.*--unverified"):
            running.run(verify_on_first_use(running.engine))


@pytest.mark.full
def test_a_checkpoint_with_no_output_head_gives_rows_and_refuses_to_generate(tmp_path):
    weights = load_file(file := build("granite", tmp_path) / "model.safetensors")
    save_file({name: weight for name, weight in weights.items() if name != "lm_head.weight"}, file)
    with running_engine(tmp_path) as running:
        running.check(ask(["final:all"]))
        for request in (ask(["final"], max_new_tokens=1), ask(["logprob"])):
            with pytest.raises(BadRequestError, match="head"):
                running.extract(request)


@pytest.mark.full
def test_blocks_whose_outputs_do_not_sum_to_the_stream_fail_rather_than_mislead(tmp_path):
    with running_engine(build("cohere", tmp_path)) as running:
        running.check(ask(["embed:all", "final:all"]))
        with pytest.raises(CaptureError, match="do not return the residual stream"):
            running.extract(ask(["layer.0"]))
