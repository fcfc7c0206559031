"""An engine's interface without a model behind it."""

import asyncio
import io
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from vlmtap.catalog import Catalog, Point
from vlmtap.images import decode_image
from vlmtap.record import Record
from vlmtap.service import EngineInfo, ImageView
from vlmtap.settings import EngineSettings

POINTS = [Point("final", 8, True), *(Point(f"layer.{block}", 8, True) for block in range(4))]
CATALOG = Catalog("fake", None, "bfloat16", {point.name: point for point in POINTS}, {"layer": 4})
INFO = EngineInfo(CATALOG, {}, ("layer.1:last",), max_tokens=100, can_generate=True, batch_size=2, replicas=1)
PIXELS = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)


def fake_plan(gpu=False, ranks=1, **settings):
    chosen = EngineSettings(model="fake", **settings)
    return SimpleNamespace(settings=chosen, gpu=gpu, ranks=ranks, info=INFO, caveat=None)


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
        self.view = ImageView("last", "stretch")
        self.uploads = 0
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

    async def detokenize(self, token_ids):
        return [chr(token % 0xD800) for token in token_ids]

    async def image_view(self):
        return self.view

    def note_upload(self, seconds):
        self.uploads += 1


class ColorBackend(FakeBackend):
    """Features follow the input. A token is a character, and the answer repeats the prompt.

    An image is a black tile and then a 4 x 4 overview. A patch's row is its colour, and the rows of the
    letters r, g and b are those colours. `final` swaps red and blue in the letters' rows.
    """

    def __init__(self, dtype="bfloat16"):
        super().__init__()
        self.info = replace(INFO, catalog=replace(CATALOG, dtype=dtype), max_tokens=1000)

    async def extract(self, request, limits):
        self.requests.append(request)
        if self.errors:
            raise self.errors.pop(0)
        turns = request.prompt if isinstance(request.prompt, tuple) else ()
        text = "".join(part for turn in turns for part in turn.content if isinstance(part, str)) or "?"
        answer = text[: request.sampling.max_new_tokens]
        colors, patches = [], []
        for file in (image for image in request.images if isinstance(image, bytes)):
            overview = Image.fromarray(decode_image(file)).resize((4, 4), Image.Resampling.BOX)
            colors += [[0, 0, 0]] * 16 + (np.array(overview).reshape(16, 3) / 255).tolist()
            patches += [[0, *cell] for cell in np.ndindex(2, 4, 4)]
        letters = [[letter == one for one in "rgb"] for letter in text + answer[:-1]]
        prompt_ids = [0] * len(colors) + [*map(ord, text)]
        record = Record(request.id, {}, {}, {}, {}, prompt_ids, [*map(ord, answer)], answer)
        for bound in self.info.catalog.bind(request.taps):
            name, step = bound.column.name, -1 if bound.point.name == "final" else 1
            rows = torch.tensor(colors + [letter[::step] for letter in letters], dtype=torch.float32)
            rows = torch.nn.functional.pad(rows, (0, 5)).to(getattr(torch, bound.column.dtype))
            record.columns[name] = bound.column
            record.features[name] = rows.mean(0) if bound.column.one_row else rows
            if not bound.column.one_row:
                record.positions[name] = torch.arange(len(rows), dtype=torch.int32)
                record.patches[name] = torch.tensor(patches + [[-1] * 4] * len(letters), dtype=torch.int32)
        return record
