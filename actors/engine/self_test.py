"""The self-test, which compares an engine's fast path with a slow path through the same loaded model.

The fast path is batched, and compiled if the engine is. The slow path runs one request at a time, uncompiled.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from vlmtap.actors.planning.plan import EnginePlan
from vlmtap.actors.protocol import RankReport
from vlmtap.errors import CaptureError, NotFiniteError
from vlmtap.taps.parser import Slice, Tap, parse_tap
from vlmtap.types.catalog import LOGPROB
from vlmtap.types.distance import RowErrors, row_errors
from vlmtap.types.engine_info import EngineInfo
from vlmtap.types.messages import build_prompt
from vlmtap.types.record import Record
from vlmtap.types.request import Image, Prompt, Request
from vlmtap.types.settings import EditSettings, PromptSettings, SamplingSettings

SHORT_TOKENS = 37
"""No CUDA graph has this size, so a step of this length tests padding."""

_MOST_ROWS = 512
_TEXT = "A heron stood by the old mill at dawn, and 12 boats went down the river before the rain came."
_FIX = "set --engine-arg enforce_eager=true"
# docs/verify.md gives the reasons.
_FLOAT32_LIMITS = RowErrors(median=3.5e-4, worst=1e-2)
_ROUNDED_LIMITS = RowErrors(median=0.15, worst=0.9)


class CheckableEngine(Protocol):
    """What the checks at start-up need from an engine."""

    plan: EnginePlan
    info: EngineInfo

    @property
    def has_output_head(self) -> bool: ...

    async def token_ids(self, text: str) -> list[int]: ...

    async def run_isolated(
        self, requests: Sequence[Request], token: int, *, uncompiled: bool
    ) -> list[Record]: ...

    async def reports(self) -> list[RankReport]: ...


@dataclass(frozen=True)
class Difference:
    """How far one tap of one request differs between the fast path and the slow path."""

    tap: str
    errors: RowErrors
    limits: RowErrors

    @property
    def ok(self) -> bool:
        return self.errors.within(self.limits)


class SelfTest:
    """Builds and runs test requests. They use every declared point, operation and edit slot of the engine."""

    def __init__(self, engine: CheckableEngine, text: list[int]) -> None:
        self._engine, info = engine, engine.info
        taps = info.catalog.bind(info.checked_taps)
        self._points = list({bound.point.name: bound.tap.point for bound in taps}.values())
        self._chains = {
            bound.kind: _on_last_rows(bound.tap)
            for bound in taps
            if bound.tap.without_storage_ops.plus_ops and not bound.normalises
        }
        slots = info.catalog.edit_capacity.slots if info.catalog.edit_capacity else {}
        self._edit_settings = EditSettings(
            edits=tuple(f"{point}:1..+scale[0.5]" for point in slots for _ in range(slots[point]))
        )
        self._text = text
        self._token = self._text[len(self._text) // 2]
        rounds = info.catalog.dtype != "float32" or engine.plan.quantised
        self._limits = _ROUNDED_LIMITS if rounds else _FLOAT32_LIMITS

    @classmethod
    async def of(cls, engine: CheckableEngine) -> "SelfTest":
        return cls(engine, await engine.token_ids(_TEXT))

    def text(self, tokens: int, new_tokens: int = 0, start: int = 0) -> Request:
        """Build a text request of `tokens` tokens, or of as many as the engine accepts."""
        info = self._engine.info
        new_tokens = min(new_tokens, info.max_tokens - 1) if info.can_generate else 0
        tokens = min(tokens, info.max_tokens - max(new_tokens, 1))
        prompt = list(itertools.islice(itertools.cycle(self._text), start, start + tokens))
        return self.request(prompt, new_tokens=new_tokens)

    def request(self, prompt: Prompt, images: tuple[Image, ...] = (), new_tokens: int = 0) -> Request:
        """Build a request for this prompt, with all of the self-test's taps and edits."""
        # All the rows of a long prompt could take gigabytes. Its last ones come in a step of their own.
        long = isinstance(prompt, list) and len(prompt) > _MOST_ROWS
        selections = [f"sample{_MOST_ROWS}", *[f"-{2 * SHORT_TOKENS}.."] * long]
        wanted = itertools.product(self._points, selections)
        texts = [*(f"{point}:{rows}" for point, rows in wanted), *self._chains.values()]
        taps = tuple(f"t{n}={text}" for n, text in enumerate(texts))
        sampling = SamplingSettings(max_new_tokens=new_tokens)
        return Request("rehearsal", prompt, images, taps, sampling, edit_settings=self._edit_settings)

    def image_prompt(self) -> Prompt | None:
        """Return a prompt with one image placeholder, or None for a text model."""
        plan, question = self._engine.plan, PromptSettings()
        if not (family := plan.load_family()).takes_images:
            return None
        processor = plan.load_processor(family)
        return (
            build_prompt(question, 1) if processor.chat_template else processor.image_token + question.prompt
        )

    def example(self, taps: Sequence[str], new_tokens: int) -> Request:
        """A request such as a user would send, with a picture if the model takes one."""
        prompt = self.image_prompt()
        images = () if prompt is None else (example_picture(0),)
        named = tuple(f"t{n}={tap}" for n, tap in enumerate(taps))
        return Request("example", prompt or _TEXT, images, named, SamplingSettings(max_new_tokens=new_tokens))

    async def alone(self, request: Request) -> Record:
        """Run a request on the fast path, with no cache and no other request."""
        return (await self._engine.run_isolated([request], self._token, uncompiled=False))[0]

    async def uncompiled(self, request: Request) -> Record:
        """Run a request on the slow path."""
        try:
            return (await self._engine.run_isolated([request], self._token, uncompiled=True))[0]
        except NotFiniteError as error:
            raise error.explained(self._engine.info.catalog.dtype) from None

    async def compare(self, requests: Sequence[Request]) -> list[Difference]:
        """Run the requests in one batch on the fast path and singly on the slow path, and compare them."""
        references = [await self.uncompiled(request) for request in requests]
        try:
            records = await self._engine.run_isolated(requests, self._token, uncompiled=False)
        except NotFiniteError as error:
            raise CaptureError(f"{error} on the fast path only; {_FIX}") from None
        return [
            Difference(tap, row_errors(rows, expected, _norm_floor(tap)), self._limits)
            for record, reference in zip(records, references, strict=True)
            for name, rows in record.features.items()
            if rows is not None and len(rows) and (expected := reference.features[name]) is not None
            for tap in [record.columns[name].tap]
        ]


def example_picture(seed: int) -> np.ndarray:
    """Return a picture of random colour blocks. All have one size, so that any tower can batch them."""
    return np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8).repeat(40, 0).repeat(40, 1)


def _norm_floor(text: str) -> float:
    """The lower bound on the row norm by which a tap's error is divided.

    A score or a latent can be close to 0, where rounding alone changes it by its own size.
    """
    tap = parse_tap(text)
    return float(bool(tap.plus_ops) or tap.point == LOGPROB)


def _on_last_rows(tap: Tap) -> str:
    """Return the tap with its selection replaced by the last three rows, which every request has.

    Merging and the compact forms are left out. They run in the replica, and turn the least difference
    between two runs into another cluster or sign.
    """
    return replace(tap.without_storage_ops, selections=(Slice(-3, None),), queries=()).unnamed


async def check_first_request(engine: CheckableEngine) -> None:
    """Run one request at start-up, so that a broken model or compiled graph fails once and early."""
    self_test = await SelfTest.of(engine)
    request = self_test.text(SHORT_TOKENS, new_tokens=3)
    if engine.plan.load_scope.compiled_points is None:
        await self_test.uncompiled(request)
        return
    for difference in await self_test.compare([request]):
        if not difference.ok:
            raise CaptureError(
                f"compiled, the rows of {difference.tap} are up to {difference.errors.worst:.2g} of their "
                f"length away from the same model's uncompiled ones; {_FIX}"
            )
