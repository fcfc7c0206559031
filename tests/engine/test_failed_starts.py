"""An engine that cannot work does not start, and says why in its own words."""

import asyncio
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.harness import running_engine
from tests.tiny import build
from vlmtap.actors.checkpoints import Checkpoint
from vlmtap.actors.engine import engine
from vlmtap.actors.vllm import launch
from vlmtap.errors import UsageError, VlmtapError

pytestmark = pytest.mark.engine


def queues():
    return set(Path("/dev/shm").glob("psm_*"))


def failed_start(model, kind=VlmtapError, **settings):
    earlier = queues()
    with pytest.raises(kind) as caught, running_engine(model, **settings):
        pass
    assert not [child for child in psutil.Process().children(True) if child.name().startswith("VLLM::")]
    new, deadline = queues() - earlier, time.monotonic() + 120
    while left := new & queues():  # Another test's go too, once its engine has started.
        assert time.monotonic() < deadline, left
        time.sleep(0.1)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def with_weights(folder, change):
    weights = load_file(file := build("llama", folder, layers=1) / "model.safetensors")
    change(weights)
    save_file(weights, file, {"format": "pt"})
    return folder


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_weight_is_missing(ranks, tmp_path):
    model = with_weights(tmp_path, lambda weights: weights.pop("model.norm.weight"))
    unchecked = {"download_dir": str(tmp_path)}  # It is then a rank that finds the fault.
    assert "model.norm.weight" in failed_start(model, tensor_parallel=ranks, engine_args=unchecked)


@pytest.mark.full
def test_the_core_is_killed_as_it_starts(tmp_path, monkeypatch):
    start = launch._CoreProcess.start
    monkeypatch.setattr(launch._CoreProcess, "start", lambda core: (start(core), core.kill()))
    assert "killed for lack of memory" in failed_start(build("llama", tmp_path, layers=1))


def test_a_call_to_the_ranks_ends_if_the_core_dies_before_it_answers(monkeypatch):
    from vlmtap.actors.vllm import client

    async def never_answered(method, args):
        llm.errored = True
        await asyncio.Event().wait()

    monkeypatch.setattr(client, "_HEALTH_POLL_S", 0.01)
    llm = SimpleNamespace(errored=False, collective_rpc=never_answered)
    call = client.VllmClient(llm, None, mock.Mock()).ask_ranks("capture_stats")
    with pytest.raises(client.EngineDeadError):
        asyncio.run(asyncio.wait_for(call, 30))


def test_vllm_refuses_an_argument(tmp_path):
    model = build("llama", tmp_path, layers=1)
    assert "gpu_memory_utilization" in failed_start(
        model, UsageError, engine_args={"gpu_memory_utilization": 7}
    )


@pytest.mark.full
def test_the_model_overflows_on_any_prompt(tmp_path):
    model = with_weights(tmp_path, lambda weights: weights["model.layers.0.mlp.up_proj.weight"].mul_(1e5))
    assert "overflows float16 on this request; use --dtype bfloat16" in failed_start(model, dtype="float16")


def test_a_kernel_fails_in_the_first_step(tmp_path, monkeypatch):
    check = engine.check_first_request

    async def fail_first(started):
        await started._vllm.ask_ranks("fail_next_step")
        await check(started)

    monkeypatch.setattr(engine, "check_first_request", fail_first)
    assert failed_start(build("llama", tmp_path, layers=1)) == "ArithmeticError: a kernel failed"


@pytest.mark.parametrize("when", ["before", pytest.param("after", marks=pytest.mark.full)])
def test_the_weights_change_around_the_load(when, tmp_path, monkeypatch):
    def change_then(call):
        def changed(*args):
            with (tmp_path / "model.safetensors").open("r+b") as file:
                file.seek(-3, 2)
                file.write(b"x")
            return call(*args)

        return changed

    owner, name = (Checkpoint, "materialise") if when == "before" else (engine, "launch")
    monkeypatch.setattr(owner, name, change_then(getattr(owner, name)))
    assert "model.safetensors differs" in failed_start(build("llama", tmp_path, layers=1), UsageError)


@pytest.mark.full
def test_a_bias_that_vllm_would_drop(tmp_path):
    bias = {"model.layers.0.self_attn.q_proj.bias": torch.ones(256)}
    assert "which vLLM would drop" in failed_start(
        with_weights(tmp_path, lambda weights: weights.update(bias))
    )
