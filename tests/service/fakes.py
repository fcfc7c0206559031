"""An engine's interface without a model behind it."""

import asyncio
import io
import threading
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from vlmtap.catalog import Catalog, Point
from vlmtap.record import Record
from vlmtap.service import EngineInfo
from vlmtap.settings import EngineSettings

POINTS = [Point("final", 8, True), *(Point(f"layer.{block}", 8, True) for block in range(4))]
CATALOG = Catalog("fake", None, "bfloat16", {point.name: point for point in POINTS}, {"layer": 4})
INFO = EngineInfo(CATALOG, {}, ("layer.1:last",), max_tokens=100, can_generate=True, batch_size=2, replicas=1)
PIXELS = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)


def fake_plan(gpu=False, ranks=1, **settings):
    return SimpleNamespace(settings=EngineSettings(model="fake", **settings), gpu=gpu, ranks=ranks, info=INFO)


def png(pixels=PIXELS):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def record_for(request):
    """Three rows a tap, or none for `generated`, with values that float16 cannot hold."""
    generator = torch.Generator().manual_seed(0)
    record = Record(request.id, {}, {}, {}, {}, [5, 6, 7], [8], "é <b>")
    positions = torch.arange(3, dtype=torch.int32)
    for bound in CATALOG.bind(request.taps):
        name, count = bound.column.name, 0 if "generated" in bound.tap.selections else 3
        rows = torch.randn(8, count, generator=generator).T * 70_000
        record.columns[name] = bound.column
        if bound.column.one_row:
            record.features[name] = rows[0] if count else None
        else:
            record.features[name] = rows.bfloat16()
            record.positions[name] = positions[:count]
            record.patches[name] = torch.arange(4 * count, dtype=torch.int32).reshape(count, 4) - 1
    return record


class FakeBackend:
    """Raises `errors` one by one, and never answers the prompt token ids `[0]`."""

    info = INFO

    def __init__(self):
        self.requests = []
        self.errors = []
        self.ready = True
        self.waiting = threading.Event()
        self.cancelled = threading.Event()

    async def extract(self, request, limits):
        self.requests.append(request)
        self.limits = limits
        if self.errors:
            raise self.errors.pop(0)
        if request.prompt == [0]:
            self.waiting.set()
            try:
                await asyncio.Event().wait()
            finally:
                self.cancelled.set()
        return record_for(request)

    async def is_ready(self):
        return self.ready
