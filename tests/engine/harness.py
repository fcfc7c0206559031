"""Runs a real engine beside the tests, and holds its answers against transformers'."""

import asyncio
import os
import threading
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, cached_property, partial

import pytest
import torch

from tests.engine.processes import starting_engines
from vlmtap.actors.engine import Engine
from vlmtap.actors.planning.plan import plan_engine
from vlmtap.types.messages import build_prompt
from vlmtap.types.request import Request
from vlmtap.types.settings import EditSettings, EngineSettings, PromptSettings, SamplingSettings

TOLERANCE = 1e-4
ON_GPU = bool(os.environ.get("VLMTAP_TEST_ON_GPU"))


def ask(taps, *images, prompt="What is this?", id="row", answer=None, edits=(), tensors=None, **sampling):
    turns = build_prompt(PromptSettings(prompt=prompt), len(images), answer)
    edit_settings = EditSettings(edits=edits, tensors=tensors or {}).loaded()
    return Request(id, turns, images, tuple(taps), SamplingSettings(**sampling), edit_settings=edit_settings)


def assert_same(record, expected):
    assert record.prompt_token_ids == expected.prompt_token_ids
    assert record.output_token_ids == expected.output_token_ids
    assert list(record.features) == list(expected.features)
    for name, feature in expected.features.items():
        torch.testing.assert_close(
            record.features[name],
            feature,
            atol=TOLERANCE,
            rtol=0,
            msg=lambda text, name=name: f"{name}: {text}",
        )
    for name, positions in expected.positions.items():
        assert record.positions[name].tolist() == positions.tolist(), name
    assert record.indices.keys() == expected.indices.keys()
    for name, indices in expected.indices.items():
        apart = (expected.features[name].diff().abs() > 2 * TOLERANCE).all(-1)  # Ties may go either way.
        assert torch.equal(record.indices[name][apart][..., :-1], indices[apart][..., :-1]), name


@cache
def reference_for(checkpoint, heads=(), dtype="float32"):
    from vlmtap.verify import Reference

    return Reference(checkpoint, dtype, heads=dict(heads))


class RunningEngine:
    def __init__(self, plan, loop):
        self.plan, self._loop = plan, loop
        self.engine = self.run(
            Engine.start(plan, engines_on_node=os.cpu_count())
        )  # One thread for each rank.

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def extract(self, *requests):
        """The records of requests that are in flight together."""

        async def together():
            return await asyncio.gather(*map(self.engine.extract, requests))

        return self.run(together())

    def on_ranks(self, method, *args):
        """Call one of the methods that preload.py gives the workers."""
        if ON_GPU:
            pytest.skip("a GPU's engine is spawned, and lacks the methods that break it")
        return self.run(self.engine._vllm.ask_ranks(method, *args))

    def stats(self):
        return self.run(self.engine.stats())

    @cached_property
    def reference(self):
        return reference_for(self.plan.checkpoint, tuple(self.plan.settings.heads.items()))

    def expected(self, request, output_token_ids=None):
        catalog = self.plan.info.catalog
        edits = catalog.bind_edits(request.edit_settings.edits, request.edit_settings.tensors)
        return self.reference.extract(request, catalog.bind(request.taps), output_token_ids, edits)

    def check(self, *requests):
        records = self.extract(*requests)
        for request, record in zip(requests, records, strict=True):
            if self.plan.info.catalog.dtype != "float32":
                self._check_rounded(request, record)
                continue
            followed = record.output_token_ids if request.sampling.temperature else None
            assert_same(record, self.expected(request, followed))
        return records

    def _check_rounded(self, request, record):
        from vlmtap.verify.checks import check_record

        load = partial(reference_for, self.plan.checkpoint, ())
        assert not [one for one in check_record(record, request, self.plan.info.catalog, load) if not one.ok]

    def assert_feeds_back(self, request, grid=None):
        from vlmtap import Embeddings

        (pixels,) = self.extract(replace(request, taps=(*request.taps, "embeds=image_embeds")))
        embeddings = Embeddings(pixels.features.pop("embeds"), "after_projector", grid)
        del pixels.positions["embeds"]
        assert_same(self.extract(replace(request, images=(embeddings,)))[0], pixels)


@contextmanager
def running_engine(
    model,
    *,
    overlap=False,
    gpu_paths=False,
    taps=None,
    engine_args=None,
    dtype="float32",
    edit_settings=None,
    **settings,
):
    """`overlap` switches on async scheduling, as a GPU has it, and `gpu_paths` the rest of like_gpu.py."""
    engine_args = {"async_scheduling": overlap, **(engine_args or {})} | (
        {"skip_mm_profiling": False} if gpu_paths else {}
    )
    if ON_GPU:  # A cache of a fixed size lets several engines start on one card at once.
        engine_args = {"gpu_memory_utilization": 0.05, "kv_cache_memory_bytes": 1 << 30} | engine_args
    settings = EngineSettings(
        model=str(model), dtype=dtype, engine_args=engine_args, **{"preparers": 0} | settings
    )
    if ON_GPU and settings.tensor_parallel * settings.pipeline_parallel > torch.cuda.device_count():
        pytest.skip("too few GPUs")
    plan = plan_engine(
        settings,
        taps,
        generate=False,
        gpu=ON_GPU,
        edit_settings=edit_settings,
        open_to_edits=edit_settings is not None,
    )
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    with nullcontext() if ON_GPU else starting_engines(gpu_paths):
        running = RunningEngine(plan, loop)

    async def stop():
        running.engine.shutdown()

    try:
        yield running
    finally:
        running.run(stop())
        loop.call_soon_threadsafe(loop.stop)
