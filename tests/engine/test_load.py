"""`vlmtap.load`, and HTTP, on a real engine."""

import asyncio
import gc
import itertools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import weakref
from functools import partial
from pathlib import Path

import nbclient
import nbformat
import PIL.Image
import psutil
import pytest
import ray
import torch
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText

import vlmtap
from tests.engine.harness import ask, assert_same, reference_for
from tests.engine.processes import starting_engines
from tests.engine.streams import assert_streams_transformers_rows
from tests.engine.test_whole_job import bind
from tests.tiny import build, picture
from vlmtap.deployments.cluster import connect
from vlmtap.types.messages import build_prompt
from vlmtap.types.request import Request
from vlmtap.types.settings import PromptSettings

pytestmark = pytest.mark.engine

ROOT = Path(__file__).parents[2]
TAPS = ["last=final:last", "rows=layer.1:all"]
CAT, DOG = picture(90, 60, seed=1), picture(60, 90, seed=2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = build("qwen2_vl", tmp_path_factory.mktemp("model"))
    config = json.loads((file := folder / "generation_config.json").read_text())
    config["suppress_tokens"] = list(range(0, 200, 2))
    file.write_text(
        json.dumps(config | {"do_sample": True, "repetition_penalty": 3.0, "top_k": 2, "top_p": 1e-3})
    )
    return str(folder)


def load(model, **settings):
    with starting_engines():
        return vlmtap.load(model, dtype="float32", **settings)


@pytest.fixture(scope="module")
def engine(model):
    async def in_a_running_loop():
        return load(model, taps=TAPS, engine_args={"kv_cache_memory_bytes": 8 << 20})

    with asyncio.run(in_a_running_loop()) as engine:
        yield engine


def expected(model, request):
    return reference_for(model).extract(request, bind(model, request.taps))


def test_every_form_of_an_image(engine, model, tmp_path):
    PIL.Image.fromarray(CAT).save(path := tmp_path / "cat.png")
    wanted = expected(model, ask(TAPS, CAT, prompt="Why?", max_new_tokens=2))
    for image in (CAT, PIL.Image.open(path), path, str(path), path.read_bytes()):
        assert_same(engine.extract(image, prompt="Why?", max_new_tokens=2), wanted)
    content = [{"type": "image", "image": PIL.Image.open(path)}, {"type": "text", "text": "Why?"}]
    assert_same(engine.extract(messages=[{"role": "user", "content": content}], max_new_tokens=2), wanted)


def test_the_checkpoints_generation_config_is_applied(engine, model):
    records = [engine.extract(prompt="Why?", max_new_tokens=12, temperature=t) for t in (0, 1.5)]
    prompt = torch.tensor([records[0].prompt_token_ids])
    generate = partial(AutoModelForImageTextToText.from_pretrained(model).generate, prompt, max_new_tokens=12)
    greedy, sampled, plain = (
        generate(**options)[0, prompt.shape[1] :].tolist()
        for options in (
            {"do_sample": False},
            {"temperature": 1.5},
            {"do_sample": False, "repetition_penalty": 1.0},
        )
    )
    assert [record.output_token_ids for record in records] == [greedy, sampled] and greedy != plain
    assert generate(do_sample=False, suppress_tokens=[1])[0, prompt.shape[1] :].tolist() != greedy


def test_the_context_is_as_long_as_the_kv_cache_holds(engine):
    most = engine.info.max_tokens
    assert 1900 < most <= 2048
    assert len(engine.extract(prompt_token_ids=[40] * (most - 1)).features["rows"]) == most - 1
    with pytest.raises(vlmtap.TooLargeError, match=f"limit of {most} tokens"):
        engine.extract(prompt_token_ids=[40] * most)


def test_a_stream(engine, model, tmp_path):
    assert_streams_transformers_rows(engine, partial(expected, model), tmp_path)


def test_a_prefill(engine, model):
    request = Request(
        "row", build_prompt(PromptSettings(prefill="It is"), 1), (CAT,), (*TAPS, "final:answer")
    )
    assert_same(engine.extract(CAT, prefill="It is", taps=request.taps), expected(model, request))


def test_a_head_is_added_without_another_start(engine, tmp_path):
    save_file({"weight": 2 * torch.eye(3, 256)}, path := tmp_path / "probe.safetensors")
    engine.add_head("probe", str(path))
    features = engine.extract(CAT, taps=["row=final", "x=final+head[probe]"]).features
    torch.testing.assert_close(features["x"], 2 * features["row"][:3])


def test_a_records_repr_is_a_few_lines(engine):
    text = repr(engine.extract(CAT, taps=["layer.*:all", "layer.*.q:all"], max_new_tokens=3))
    assert len(text.splitlines()) == 7 and len(text) < 400 and "layer_0_all: float32 [" in text


def test_map_keeps_the_order_and_outlives_a_bad_row(engine, model):
    rows = [DOG, {"image": "missing.png"}, {"image": CAT, "prompt": "Own", "id": "cat"}]
    records = engine.map(rows, prompt="Why?")
    assert_same(next(records), expected(model, ask(TAPS, DOG, prompt="Why?")))
    with pytest.raises(vlmtap.BadRequestError, match=r"row '1': cannot read .*missing\.png"):
        next(records)
    assert_same(next(records), expected(model, ask(TAPS, CAT, prompt="Own")))
    kinds = [type(result) for result in engine.map(rows, return_exceptions=True)]
    assert kinds == [vlmtap.Record, vlmtap.BadRequestError, vlmtap.Record]


def test_rows_from_before_the_source_failed_are_delivered(engine):
    def rows():
        yield from (CAT, DOG)
        raise OSError("the disk went away")

    records = engine.map(rows())
    assert [next(records).id, next(records).id] == ["0", "1"]
    with pytest.raises(OSError, match="went away"):
        next(records)


@pytest.mark.full
def test_map_keeps_the_batch_full_and_holds_a_bounded_number_of_rows(engine):
    inner, read, alive = engine._thread, itertools.count(1), weakref.WeakSet()
    pulled, batch = 0, inner.engine.info.batch_size

    def rows():
        nonlocal pulled
        for number in range(10_000):
            pulled = next(read)
            yield {"prompt_token_ids": [40 + number % 50, 41]}

    async def resume_when_two_batches_wait():
        while inner.engine._llm.get_num_unfinished_requests() < 2 * batch:
            await asyncio.sleep(0.01)
        await inner.engine._llm.resume_generation()

    inner.run(inner.engine._llm.pause_generation(mode="keep", clear_cache=False))
    inner.submit(resume_when_two_batches_wait())
    for number, record in enumerate(engine.map(rows(), taps="embed")):
        assert record.id == str(number) and pulled == min(number + 2 * batch, 10_000)
        if number % 10 == 0:
            alive.add(record.features["embed_last"].untyped_storage())
    stats = inner.run(inner.engine.stats())
    gc.collect()
    assert number == 9_999 and len(alive) <= 2 and stats["held"] == 0


def test_a_closed_engine_leaves_nothing_and_another_loads(model, tmp_path):
    def cores():
        children = multiprocessing.active_children()
        return {psutil.Process(child.pid) for child in children if child.name.startswith("EngineCore")}

    others, variables = cores(), dict(os.environ)
    for _ in range(2):
        with load(model, taps="layer.0") as engine:
            (core,) = cores() - others
            assert_same(engine.extract(CAT, prompt="What is this?"), expected(model, ask(["layer.0"], CAT)))
        assert not core.is_running() and dict(os.environ) == variables
        with pytest.raises(vlmtap.UnavailableError, match="closed"):
            engine.extract(CAT)


SCRIPT = """
import logging, os, signal, sys, time
import vlmtap

print("top", flush=True)
logging.basicConfig(filename="own.log", filemode="w")
engine = vlmtap.load(sys.argv[1], taps="layer.0")
try:
    os.killpg(0, signal.SIGINT)
    time.sleep(60)
except KeyboardInterrupt:
    time.sleep(1)
print(list(engine.extract(prompt="Why?").features), flush=True)
logging.warning("still open")
assert "ray" not in sys.modules or not sys.modules["ray"].is_initialized()
"""


def test_a_script_with_no_main_guard_that_is_interrupted_and_never_closes(model, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "script.py", model],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        start_new_session=True,
        timeout=300,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    assert (done.returncode, done.stdout) == (0, "top\n['layer_0_last']\n"), done.stderr
    assert "still open" in (tmp_path / "own.log").read_text() and "INFO" not in done.stderr
    assert "Loading the model (float32, CPU)" in done.stderr and "resource_tracker" not in done.stderr


@pytest.mark.full
def test_inside_a_ray_actor(model):
    class Embedder:
        def __init__(self):
            self.engine = vlmtap.load(model, taps=TAPS)

        def embed(self, image):
            with self.engine:
                return self.engine.extract(image, prompt="What is this?")

    with connect(new=True):
        record = ray.get(ray.remote(Embedder).remote().embed.remote(CAT))
    assert_same(record, expected(model, ask(TAPS, CAT)))


@pytest.mark.full
def test_the_example_notebook():
    notebook = nbformat.read(ROOT / "examples" / "first_look.ipynb", 4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": ROOT / "examples"}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 2
