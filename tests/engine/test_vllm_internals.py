"""What vlmtap relies on in vLLM. Run this first after an upgrade: it starts no engine."""

import inspect
from importlib import import_module
from pathlib import Path

import pytest

from vlmtap.actors.vllm import error_relay, models
from vlmtap.actors.vllm.internals import OVERRIDDEN, check_internals
from vlmtap.errors import UsageError

pytestmark = pytest.mark.engine


def test_vllm_has_all_that_is_overridden():
    check_internals(everything=True)


def test_an_override_whose_target_is_gone_is_refused_by_name(monkeypatch):
    from vllm.v1.core.sched.scheduler import Scheduler

    monkeypatch.delattr(Scheduler, "_get_local_prefix_cache_hit")
    with pytest.raises(UsageError, match=r"no vllm.*Scheduler._get_local_prefix_cache_hit"):
        check_internals()


def test_the_guide_to_upgrading_lists_them():
    guide = (Path(__file__).parents[2] / "docs/upgrading-vllm.md").read_text()
    names = {name.rpartition(".")[2] for names in OVERRIDDEN.values() for name in names}
    assert not {name for name in names if f"`{name}`" not in guide}


def test_the_registered_models_exist():
    assert all(hasattr(import_module(module), name) for name, module in models._MODELS.items())


def test_vllm_still_logs_the_errors_that_end_its_processes():
    sources = "".join(inspect.getsource(import_module(name)) for name in error_relay._LOGGERS)
    assert all(f'"{start}' in sources for start in error_relay._FATAL)
