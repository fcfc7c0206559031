"""An engine with no model behind the real shard writer. A row's id says how it should go wrong."""

import asyncio
import io
import os
import signal
from contextlib import asynccontextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from vlmtap.actors.preprocess.files import fetch_media, to_picture
from vlmtap.actors.preprocess.hashes import content_hash, pixel_hash
from vlmtap.deployments.shard_writing import write_shard
from vlmtap.errors import BadRequestError, CaptureError, StoreError, UnavailableError
from vlmtap.types.catalog import Catalog, Point
from vlmtap.types.engine_info import EngineInfo
from vlmtap.types.record import InputHashes, PreparedInput, Record

INFO = EngineInfo(
    catalog=Catalog("mock", None, "float32", {"final": Point("final", 3, per_token=True)}, {}),
    identity={"model": "mock", "dtype": "float32"},
    default_taps=("final:last",),
    max_tokens=64,
    can_generate=False,
    batch_size=2,
    replicas=1,
)


def color(number):
    return [number % 256, number // 256, 7]


def png(number):
    data = io.BytesIO()
    Image.new("RGB", (4, 4), tuple(color(number))).save(data, "PNG")
    return data.getvalue()


class MockEngine:
    """A row's feature is its first pixel. After a crash it stays dead for one call, as if being replaced."""

    def __init__(self, prompts=None):
        self.prompts = prompts or {}
        self.brightness = 0
        self.ran = []
        self.crashes = 0
        self.dead = False
        self.admitted = 0
        self.most_admitted = 0

    def check_health(self):
        if self.dead:
            self.dead = False
            raise UnavailableError("the engine is dead")

    @asynccontextmanager
    async def admit(self, request):
        self.admitted += 1
        self.most_admitted = max(self.most_admitted, self.admitted)
        try:
            yield lambda: self._run(request)
        finally:
            self.admitted -= 1

    async def _run(self, request):
        import torch

        pixel, prepared = self.prepare(request)
        crashes = self.crashes
        self.ran.append(request.id)
        await asyncio.sleep(0.01)
        kind, _, marker = request.id.partition(":")
        if kind == "late" and not self.crashes:
            while self.admitted > 1:
                await asyncio.sleep(0.01)
            self.crashes += 1
        if kind == "poison":
            self.crashes += 1
            self.dead = True
        if self.crashes > crashes:
            raise UnavailableError("the engine core exited")
        if kind == "preempt" and not os.path.exists(marker):
            Path(marker).touch()
            os._exit(1)
        if kind == "meet":
            await meet_another_replica(Path(marker).parent)
        errors = {"bad": BadRequestError, "lost": CaptureError, "full": StoreError}
        if kind in errors:
            raise errors[kind](f"mock trouble: {kind}")
        columns = {bound.column.name: bound.column for bound in INFO.catalog.bind(request.taps)}
        features = {name: torch.tensor(pixel).float() for name in columns}
        return Record(
            request.id, columns, features, {}, {}, prepared.token_ids, [], "", hashes=prepared.hashes
        )

    def prepare(self, request):
        files = [fetch_media(image) for image in request.images]
        pixel = to_picture(files[0]).getpixel((0, 0)) if files else [0, 0, 0]
        hashes = InputHashes(content_hash(files), pixel_hash([np.array(pixel) + self.brightness]))
        return pixel, PreparedInput(self.prompts.get(request.id, [1, 2]), hashes)


async def meet_another_replica(folder):
    (folder / str(os.getpid())).touch()
    async with asyncio.timeout(120):
        while len(list(folder.iterdir())) < 2:
            await asyncio.sleep(0.2)


def meet_fate(folder, fates):
    """The Nth replica to start meets the Nth fate, and every later one the last."""
    number = 0
    while not first_time(folder / f"start-{number}"):
        number += 1
    fate = fates[min(number, len(fates) - 1)]
    if fate == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if fate != "runs":
        raise fate


def first_time(marker):
    try:
        Path(marker).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def load_or_die(load, rows):
    for kind, _, marker in (name.partition(":") for name in rows["id"].to_pylist()):
        if kind == "deadly" or (kind == "unlucky" and first_time(marker)):
            os.kill(os.getpid(), signal.SIGKILL)
    return load(rows)


class MockReplica:
    def __init__(self, refusal, before_start, info, prompts):
        if before_start:
            before_start()
        if refusal:
            raise MemoryError(refusal)
        self._info, self._engine = info, MockEngine(prompts)

    async def describe(self):
        return self._info

    async def write_shard(self, batch):
        return await write_shard(self._engine, batch)

    async def prepared_input(self, request):
        return self._engine.prepare(request)[1]

    async def change_processor(self, prompts=None, brightness=0):
        self._engine.prompts, self._engine.brightness = prompts or {}, brightness

    async def take_ran(self):
        ran, self._engine.ran = self._engine.ran, []
        return sorted(ran)


def mock_application(refusal=None, before_start=None, replicas=1, info=INFO, prompts=None, options=None):
    from ray import serve

    return serve.deployment(
        MockReplica,
        name="engine",
        ray_actor_options={"num_cpus": 0},
        health_check_period_s=1,
        max_constructor_retry_count=1,
        graceful_shutdown_wait_loop_s=0.1,
        **options or {"num_replicas": replicas, "max_ongoing_requests": 16},
    ).bind(refusal, before_start, info, prompts)
