"""Runs each kind of step, such as prefill and decode, and compares it with the uncompiled model."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from vlmtap.actors.engine import Engine
from vlmtap.actors.engine.self_test import SHORT_TOKENS, Difference, SelfTest, example_picture
from vlmtap.actors.protocol import RankReport
from vlmtap.errors import VlmtapError
from vlmtap.types.request import Request

_NEW_TOKENS = 4


@dataclass(frozen=True)
class Check:
    """The result of one check: each tap's difference from the uncompiled model, or an error."""

    name: str
    differences: list[Difference] = field(default_factory=list)
    error: str | None = None

    @property
    def ok(self) -> bool:
        return self.error is None and all(difference.ok for difference in self.differences)


@dataclass(frozen=True)
class CheckResults:
    checks: list[Check]
    ranks: list[RankReport] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)


async def run_checks(engine: Engine) -> CheckResults:
    self_test = await SelfTest.of(engine)
    first, *_ = await engine.reports()  # This also resets the count of syncs from the engine's start.
    checks = []
    for name, requests in _cases(engine, self_test, first):
        try:
            checks.append(Check(name, await self_test.compare(requests)))
        except VlmtapError as error:
            checks.append(Check(name, error=str(error)))
    try:
        ranks = await engine.reports()
    except VlmtapError as error:
        return CheckResults([*checks, Check("memory and syncs", error=str(error))])
    return CheckResults(checks, ranks, list(_unchecked(engine, first)))


def _cases(engine: Engine, self_test: SelfTest, rank: RankReport) -> Iterator[tuple[str, list[Request]]]:
    if engine.plan.load_scope.decoder_blocks:
        yield "a long prefill", [self_test.text(rank.step_tokens + SHORT_TOKENS)]
        padded = set(range(1, max(rank.graph_sizes, default=0))) - set(rank.graph_sizes)
        tokens = min(padded, key=lambda size: abs(size - SHORT_TOKENS), default=SHORT_TOKENS)
        yield "a padded short prefill", [self_test.text(tokens)]
    if engine.info.can_generate:
        yield (
            "a decode of three requests",
            [self_test.text(5 + 6 * n, _NEW_TOKENS, start=n) for n in range(3)],
        )
    if (prompt := self_test.image_prompt()) is not None:
        images = [self_test.request(prompt, (example_picture(seed),)) for seed in range(2)]
        yield "two images together", images
        yield "an image alone", images[:1]


def _unchecked(engine: Engine, rank: RankReport) -> Iterator[str]:
    plan = engine.plan
    if plan.load_scope.compiled_points is None:
        yield "compilation, since this engine runs eagerly"
    if not rank.graph_sizes:
        yield "CUDA graphs, and the padding of steps for them"
    if not engine.info.can_generate:
        yield "decoding, since this engine stops at its deepest tap"
    if not plan.gpu:
        yield "a GPU's kernels and memory, batched towers, the copy to pinned memory, host syncs and NCCL"
    yield "agreement with transformers, which `vlmtap verify` checks"
