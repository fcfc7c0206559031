"""When a model with no family file is compared with transformers. A double gives the comparison's result."""

import asyncio
from importlib import metadata
from types import SimpleNamespace
from unittest import mock

import pytest
import transformers as hf

from tests.actors.planning.test_plan import plan_for
from vlmtap.actors.engine import first_use_check
from vlmtap.errors import UsageError


@pytest.fixture
def compare(monkeypatch):
    monkeypatch.setattr(first_use_check, "_run", mock.AsyncMock(return_value=(None, None)))
    monkeypatch.setattr(first_use_check, "_compare", compare := mock.Mock(return_value=[]))
    return compare


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Runs the check as the start of an engine does."""
    monkeypatch.setenv("VLMTAP_CACHE", str(tmp_path / "cache"))

    def start(device="cpu", rope_theta=1e4, dtype="float32", **settings):
        config = hf.GraniteConfig(architectures=["GraniteForCausalLM"], rope_theta=rope_theta)
        plan = plan_for(config, tmp_path / "model", dtype=dtype, **settings)
        reports = mock.AsyncMock(return_value=[SimpleNamespace(device=device)])
        engine = SimpleNamespace(plan=plan, info=plan.info, has_output_head=True, reports=reports)
        asyncio.run(first_use_check.verify_on_first_use(engine))

    return start


def test_a_mismatch_is_refused_on_every_start_whatever_the_flags(start, compare):
    compare.return_value = ["final:all: values differ"]
    for unverified in (False, False, True):
        with pytest.raises(UsageError, match=r"differently from transformers \(final:all: values differ"):
            start(unverified=unverified)


def test_a_pass_is_remembered(start, compare):
    start()
    start()
    assert compare.call_count == 1


@pytest.mark.parametrize("change", [{"rope_theta": 1e6}, {"dtype": "bfloat16"}, {"device": "NVIDIA T4"}])
def test_a_pass_does_not_count_for_another_model_dtype_or_device(start, compare, change):
    start()
    start(**change)
    assert compare.call_count == 2


@pytest.mark.parametrize("library", ["vlmtap", "vllm", "transformers", "torch"])
def test_a_pass_does_not_count_after_an_upgrade(start, compare, monkeypatch, library):
    start()
    upgraded = SimpleNamespace(version=lambda name: "999" if name == library else metadata.version(name))
    monkeypatch.setattr(first_use_check, "metadata", upgraded)
    start()
    assert compare.call_count == 2


def test_a_comparison_that_cannot_run_needs_the_flag_and_is_no_pass(start, compare):
    compare.side_effect = UsageError("that takes 300 GB of memory")
    with pytest.raises(UsageError, match=r"300 GB of memory.*add --unverified"):
        start()
    start(unverified=True)
    start(unverified=True)
    assert compare.call_count == 3
