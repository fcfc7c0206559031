"""An engine's interface without a model behind it."""

import asyncio
import io
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from vlmtap.actors.planning.plan import plan_engine
from vlmtap.actors.preprocess.prompt_processor import PromptProcessor
from vlmtap.actors.protocol import space_of
from vlmtap.deployments.detokenizer import Detokenizer
from vlmtap.deployments.tokenizer_options import Retokenizer
from vlmtap.io.images import decode_image
from vlmtap.taps.parser import Slice
from vlmtap.taps.shapes import OpSizes
from vlmtap.types.catalog import Catalog, Point
from vlmtap.types.engine_info import EngineInfo, ImageView
from vlmtap.types.record import Record
from vlmtap.types.settings import EngineSettings
from vlmtap.types.streaming import Delta

POINTS = [
    Point(name, 8, True, editable=True) for name in ("final", *(f"layer.{block}" for block in range(4)))
]
CATALOG = Catalog("fake", None, "bfloat16", {point.name: point for point in POINTS}, {"layer": 4})
INFO = EngineInfo(CATALOG, {}, ("layer.1:last",), max_tokens=100, can_generate=True, batch_size=2, replicas=1)
PIXELS = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)


def fake_plan(gpu=False, ranks=1, **settings):
    chosen = EngineSettings(model="fake", **settings)
    return SimpleNamespace(settings=chosen, gpu=gpu, ranks=ranks, info=INFO)


def png(pixels=PIXELS):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def record_for(request):
    """Three rows a tap, or none for `generated`, with values that float16 cannot hold."""
    generator = torch.Generator().manual_seed(0)
    record = Record(request.id, {}, {}, {}, {}, [5, 6, 7], [8], "é <b>")
    positions = torch.arange(3, dtype=torch.int32)
    for bound in CATALOG.bind(request.taps) if request.taps else ():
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
    fitted_tokens = None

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

    async def generate(self, request, limits, options):
        """Plays the finished record back. The likeliest tokens are the sampled one and those after it."""
        self.options, self.limits = options, limits
        record = await self.extract(request, limits)
        tokens, count = record.output_token_ids, options.top_logprobs
        ranks = range(0 if count is None else max(count, 1))
        steps = [{token + rank: -1.0 - rank for rank in ranks} for token in tokens if ranks]
        early = max(len(tokens) - 1, 0) if options.incremental else 0
        for at in range(early):
            yield Delta(tokens[at : at + 1], record.output_text[at : at + 1], steps[at : at + 1])
            await self.after_token()
        reason = "length" if len(tokens) == request.sampling.max_new_tokens else "stop"
        yield Delta(tokens[early:], record.output_text[early:], steps[early:], reason, record)

    async def after_token(self):
        pass

    async def prompt_token_ids(self, request):
        return [5, 6, 7]

    async def max_tokens(self):
        return self.fitted_tokens or self.info.max_tokens

    async def is_ready(self):
        return self.ready

    async def detokenize(self, token_ids):
        return [bytes([token % 256]).decode(errors="surrogateescape") for token in token_ids]

    async def image_view(self):
        return self.view

    def record_upload(self, seconds):
        self.uploads += 1


class ColorBackend(FakeBackend):
    """Features follow the input. A token is a byte, and the answer repeats the prompt and then ends.

    An image is a black tile and then a 4 x 4 overview. A patch's row is its colour, and the rows of the
    letters r, g and b are those colours. `final` swaps red and blue in the letters' rows. Before such a
    letter, the first of two heads attends to the patches of its colour, and the second to the black tile.
    The lens reads a patch's colour as its letter, and in `final` as a capital.
    """

    END = 255

    def __init__(self, dtype="bfloat16"):
        super().__init__()
        points = CATALOG.points | {
            name: Point(name, 2, True) for name in (f"layer.{n}.attention" for n in range(4))
        }
        catalog = replace(CATALOG, dtype=dtype, points=points, op_sizes=OpSizes(8, 256))
        self.info = replace(INFO, catalog=catalog, max_tokens=1000)

    async def detokenize(self, token_ids):
        texts = await super().detokenize(token_ids)
        return ["</s>" if token == self.END else text for token, text in zip(token_ids, texts, strict=True)]

    async def tokenize(self, request, options):
        return None

    async def extract(self, request, limits):
        self.requests.append(request)
        if self.errors:
            raise self.errors.pop(0)
        colors, patches = [], []
        for file in (image for image in request.images if isinstance(image, bytes)):
            overview = Image.fromarray(decode_image(file)).resize((4, 4), Image.Resampling.BOX)
            colors += [[0, 0, 0]] * 16 + (np.array(overview).reshape(16, 3) / 255).tolist()
            patches += [[0, *cell] for cell in np.ndindex(2, 4, 4)]
        turns = request.prompt if isinstance(request.prompt, tuple) else ()
        text = "".join(part for turn in turns for part in turn.content if isinstance(part, str)) or "?"
        given = request.prompt[len(colors) :] if isinstance(request.prompt, list) else [*text.encode()]
        answer = [*given, self.END][: request.sampling.max_new_tokens]
        letters = [[token == one for one in b"rgb"] for token in given + answer[:-1]]
        said = bytes(token % 256 for token in answer if token != self.END).decode(errors="ignore")
        record = Record(request.id, {}, {}, {}, {}, [0] * len(colors) + given, answer, said)
        patches = torch.tensor(patches + [[-1] * 4] * len(letters), dtype=torch.int32)
        for bound in self.info.catalog.bind(request.taps) if request.taps else ():
            step = -1 if bound.point.name == "final" else 1
            rows = torch.tensor(colors + [letter[::step] for letter in letters], dtype=torch.float32)
            self._fill(record, bound, rows.view(-1, 3), patches)
        return record

    def _fill(self, record, bound, rows, patches):
        column, tap = bound.column, bound.tap
        kept, (selection, *_) = torch.arange(len(rows)), tap.selections
        if selection == "image" and not column.one_row:
            kept = kept[patches[:, 0] >= 0]
        elif isinstance(selection, Slice):
            kept = kept[selection.start : selection.stop]
        if bound.point.is_attention:
            (queries,) = tap.queries
            next_letters = rows[queries.start + 1 : queries.stop + 1].sum(0)
            heads = [rows[kept] @ next_letters, (patches[kept, 1] == 0).float()]
            rows = torch.nn.functional.normalize(torch.stack(heads, 1), p=1, dim=0) / 2
        elif column.has_indices:
            letters = torch.tensor(
                [*(b"RGBXY" if bound.point.name == "final" else b"rgbxy")], dtype=torch.int32
            )
            rows, order = torch.nn.functional.pad(rows[kept], (0, 2)).sort(descending=True, stable=True)
            record.indices[column.name] = letters[order]
        else:
            rows = torch.nn.functional.pad(rows[kept], (0, 5))[:, : column.width]
        rows = rows.to(getattr(torch, column.dtype))
        record.columns[column.name] = column
        record.features[column.name] = rows.mean(0) if column.one_row else rows
        if not column.one_row:
            record.positions[column.name], record.patches[column.name] = kept.int(), patches[kept]


class ReferenceBackend(FakeBackend):
    """A checkpoint's real plan, tokens and patches, with transformers in the engine's place."""

    def __init__(self, checkpoint, edit_settings=None, **settings):
        from vlmtap.verify import Reference

        super().__init__()
        settings = EngineSettings(model=str(checkpoint), dtype="float32", **settings)
        plan = plan_engine(settings, None, generate=True, gpu=False, edit_settings=edit_settings)
        self.info, self.prompt_processor = plan.info, PromptProcessor(plan)
        plan.source.materialise()
        self.reference = Reference(
            plan.checkpoint, "float32", settings.processor_args, heads=plan.settings.heads
        )
        self._detokenizer, self._retokenizer = Detokenizer(plan), Retokenizer(plan, self._layout)

    async def _layout(self, request):
        return self.prompt_processor.prepare(request).layout

    async def extract(self, request, limits):
        self.requests.append(request)
        catalog, layout = self.info.catalog, self.prompt_processor.prepare(request).layout
        if isinstance(request.prompt, list):  # The reference wants one placeholder an image.
            request = replace(request, prompt=self._unexpanded(request, layout))
        taps, edits = (
            catalog.bind(request.taps) if request.taps else (),
            catalog.bind_edits(request.edit_settings.edits, request.edit_settings.tensors),
        )
        record = self.reference.extract(request, taps, edits=edits)
        for bound in (bound for bound in taps if not bound.column.one_row):
            more = ((0, len(record.output_token_ids)), (0, 0))
            patches = np.pad(layout.patches(space_of(bound.point.name)), more, constant_values=-1)
            record.patches[bound.column.name] = torch.from_numpy(patches)[record.positions[bound.column.name]]
        return record

    async def prompt_token_ids(self, request):
        return (await self._layout(request)).token_ids

    def _unexpanded(self, request, layout):
        text = "".join(map(chr, layout.token_ids))
        for image in self.prompt_processor.prepare(request).images:
            filled = self.prompt_processor.tokenizer.encode(image.text, add_special_tokens=False)
            text = text.replace("".join(map(chr, filled)), chr(self.reference.processor.image_token_id), 1)
        return [*map(ord, text)]

    async def tokenize(self, request, options):
        return await self._retokenizer.token_ids(request, options)

    async def detokenize(self, token_ids):
        return self._detokenizer.detokenize(token_ids)

    async def image_view(self):
        return self._detokenizer.image_view()
