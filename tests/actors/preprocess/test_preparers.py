"""The processes that turn files into pixels, with no engine behind them."""

import asyncio
import os
from contextlib import closing
from dataclasses import replace

import PIL.Image
import psutil
import pytest
import torch

from tests.tiny import build, picture
from vlmtap.actors import pixel_buffer
from vlmtap.actors.pixel_scaling import SCALING_INPUT, normalised
from vlmtap.actors.planning.plan import plan_engine
from vlmtap.actors.preprocess.pool import PreparerPool
from vlmtap.actors.preprocess.prompt_processor import PromptProcessor
from vlmtap.corpus.columns.blobs import image_blobs
from vlmtap.errors import BadRequestError
from vlmtap.jobs.job import Job
from vlmtap.types.messages import build_prompt
from vlmtap.types.request import ImageFile, Request
from vlmtap.types.settings import EngineSettings, PromptSettings


def planned(name, folder, dtype="float32"):
    settings = EngineSettings(model=str(build(name, folder, layers=1)), dtype=dtype)
    return plan_engine(settings, None, False, gpu=False)


def asking(*images):
    return Request("row", build_prompt(PromptSettings(), len(images), None), images)


@pytest.mark.parametrize(("name", "dtype"), [("llava", "bfloat16"), ("qwen3_vl", "float32")])
def test_pixels_travel_as_bytes_and_come_back_to_the_processors_bits(tmp_path, name, dtype):
    plan, request = planned(name, tmp_path, dtype), asking(picture(301, 170, 1), picture(64, 333, 2))
    small, whole = (PromptProcessor(plan, for_engine).prepare(request).images for for_engine in (True, False))
    for sent, expected in zip(small, whole, strict=True):
        pixels = sent.inputs["pixel_values"]
        assert pixels.dtype == torch.uint8
        restored = normalised(pixels, sent.inputs[SCALING_INPUT], getattr(torch, dtype))
        assert torch.equal(restored, expected.inputs["pixel_values"])


class Deadly:
    def __reduce__(self):
        return os._exit, (1,)


@pytest.mark.cluster
def test_a_preparers_death_costs_at_most_its_own_row(tmp_path):
    plan = planned("llava", tmp_path / "model")
    PIL.Image.fromarray(picture(50, 40, 3)).save(tmp_path / "a.png")
    request = asking(ImageFile(*image_blobs("a.png", str(tmp_path))))
    expected = PromptProcessor(plan, for_engine=True).prepare(asking(picture(50, 40, 3))).images[0]

    async def check(pool):
        with closing(pixel_buffer.SharedPixelBuffer()) as room:
            (image,) = (await pool.prepare(request, room.address)).images
            pixels = pixel_buffer.get(image.places["pixel_values"].tolist())
            assert torch.equal(pixels, expected.inputs["pixel_values"])

    async def run():
        with closing(PreparerPool(plan)) as pool:
            deadly = replace(asking(b"another file"), meta={"x": Deadly()})
            error, _ = await asyncio.gather(pool.prepare(deadly, None), check(pool), return_exceptions=True)
            assert isinstance(error, BadRequestError) and "a preparer died each time" in str(error)
            assert _ is None
            await check(pool)
            parent = pool._idle[-1].process.parent()
            for victims in ([], [parent]):
                for process in victims + parent.children():
                    process.kill()
                await check(pool)
            return [parent := pool._idle[-1].process.parent(), *parent.children()]

    assert not psutil.wait_procs(asyncio.run(run()), timeout=30)[1]


@pytest.mark.parametrize(
    ("rows", "settings", "compiled"),
    [
        (10**6, {"dtype": "bfloat16"}, True),
        (100, {"dtype": "bfloat16"}, False),
        (10**6, {"dtype": "float32"}, False),
        (10**6, {"dtype": "bfloat16", "engine_args": {"enforce_eager": True}}, False),
    ],
)
def test_a_job_compiles_on_a_cpu_where_that_is_repaid(tmp_path, rows, settings, compiled):
    model = str(build("llava", tmp_path / "model", layers=1))
    job = Job.check([{"prompt": "Hi"}], tmp_path / "out", None, {"model": model, **settings})
    plan = job.compiled_if_worthwhile(first := job.plan(gpu=False), rows)
    assert (plan.load_scope.compiled_points == ["final"]) == compiled
    assert job.manifest(plan.info) == job.manifest(first.info)
