"""vlmtap: its engine alone, and its whole job into S3."""

import asyncio
import io
import tempfile
import threading
import time
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import pyarrow.parquet as pq
import torch
import transformers as hf

import vlmtap
from benchmarks.speed.workloads import Model, Output, Workload
from tests import seaweed
from vlmtap.actors.engine import Engine
from vlmtap.actors.planning.plan import EnginePlan, plan_engine
from vlmtap.types.messages import build_prompt
from vlmtap.types.record import Record
from vlmtap.types.request import Request
from vlmtap.types.settings import EditSettings, EngineSettings, PromptSettings, SamplingSettings


def _plan(model: Model, taps: list[str], **engine_args: Any) -> EnginePlan:
    settings = EngineSettings.model_validate(
        {
            "model": model.path,
            "dtype": model.dtype,
            "tensor_parallel": model.ranks,
            "processor_args": model.processor_args,
            "engine_args": engine_args,
        }
    )
    return plan_engine(settings, taps, generate=False, gpu=torch.cuda.is_available())


def _output(record: Record) -> Output:
    features = [torch.atleast_2d(feature) for feature in record.features.values()]
    return Output(len(record.prompt_token_ids), record.output_token_ids, features)


class Tapped:
    def __init__(self, model: Model, taps: list[str], **engine_args: Any) -> None:
        self._model, self._loop = model, asyncio.new_event_loop()
        self._engine = self._loop.run_until_complete(Engine.start(_plan(model, taps, **engine_args)))
        self._direction = torch.randn(hf.AutoConfig.from_pretrained(model.path).text_config.hidden_size)
        torch.set_num_threads(1)  # As Ray starts a replica.

    def run(self, workload: Workload, images: list[PIL.Image.Image]) -> list[Output]:
        taps, sampling = (workload.tap(self._model),), SamplingSettings(max_new_tokens=workload.new_tokens)
        edit_settings = EditSettings(edits=workload.edits, tensors={"T": self._direction}).loaded()
        requests = [
            Request(
                "row",
                build_prompt(PromptSettings(prompt=prompt), 1, None),
                (pixels,),
                taps,
                sampling,
                edit_settings=edit_settings,
            )
            for pixels in map(np.asarray, images)
            for prompt in workload.prompts
        ]

        async def together() -> list[Record]:
            return await asyncio.gather(*map(self._engine.extract, requests))

        return list(map(_output, self._loop.run_until_complete(together())))


class Untapped(Tapped):
    """The same engine, whose requests order no rows. Users cannot ask for that."""

    def __init__(self, model: Model) -> None:
        super().__init__(model, ["final:last"])
        self._engine._bind = lambda taps: ()


class WholeJob:
    """Ray Data reads the files, a Serve replica runs them, and SeaweedFS takes the shards."""

    def __init__(self, model: Model, taps: list[str]) -> None:
        from ray import serve

        from vlmtap.deployments.app import build_engine, deploy
        from vlmtap.deployments.cluster import connect

        self._taps, self._running = taps, ExitStack()
        folder = self._running.enter_context(tempfile.TemporaryDirectory())
        self._running.enter_context(seaweed.seaweed(Path(folder) / "s3"))
        self._running.enter_context(connect(new=True))
        serve.start(proxy_location="Disabled")
        plan = _plan(model, taps)
        deploy(build_engine(plan), "benchmark")
        self._job: dict[str, Any] = {"service": "benchmark", "batch_size": plan.info.batch_size}

    def run_folder(self, workload: Workload, folder: Path) -> tuple[float, list[Output]]:
        """Seconds for all rows at the steady rate: that from the first shard's arrival to the last's."""
        prefix, s3, done = uuid.uuid4().hex, seaweed.client(), threading.Event()
        arrivals: dict[str, float] = {}

        def watch() -> None:
            while not done.wait(0.2):
                for key in seaweed.shard_keys(s3, prefix):
                    arrivals.setdefault(key, time.perf_counter())

        threading.Thread(target=watch).start()
        url = f"s3://{seaweed.BUCKET}/{prefix}"
        try:
            vlmtap.extract(folder, url, taps=self._taps, prompt=workload.prompts[0], **self._job)
            time.sleep(0.5)
        finally:
            done.set()
        records = sorted(vlmtap.open(url), key=lambda record: record.id)
        first = s3.get_object(Bucket=seaweed.BUCKET, Key=next(iter(arrivals)))["Body"].read()
        later_rows = max(len(records) - pq.read_metadata(io.BytesIO(first)).num_rows, 1)
        seconds = (max(arrivals.values()) - min(arrivals.values())) * len(records) / later_rows
        return seconds, list(map(_output, records))
