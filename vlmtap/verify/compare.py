"""Judges an engine's record against transformers'. docs/verify.md gives the reasons for the limits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from vlmtap.distance import Errors, row_errors
from vlmtap.record import Record
from vlmtap.settings import DType

HEADROOM = 3
"""How many times transformers' own 16-bit error the engine's may be."""


@dataclass(frozen=True)
class Verdict:
    name: str
    shape: tuple[int, ...] | None
    problem: str | None = None
    largest_error: float | None = None
    """Of any one element."""
    cosine: float | None = None
    """Of the least similar row."""
    errors: Errors | None = None
    limits: Errors | None = None

    @property
    def ok(self) -> bool:
        return self.problem is None


def compare(
    record: Record, reference: Record, dtype: DType, yardstick: Record | None = None
) -> list[Verdict]:
    """A verdict on the prompt's tokens, the output's tokens, and each of the reference's taps.

    `reference` is computed in float32. `yardstick` is the same computed in `dtype`, whose error then sets
    the limits. Without one, every row must keep half of the digits that `dtype` holds.
    """
    precision = torch.finfo(getattr(torch, dtype)).eps
    return [
        _compare_tokens("prompt tokens", record.prompt_token_ids, reference.prompt_token_ids),
        _compare_tokens("output tokens", record.output_token_ids, reference.output_token_ids),
        *(_compare_tap(name, record, reference, yardstick, precision) for name in reference.features),
    ]


def _compare_tokens(name: str, got: list[int], expected: list[int]) -> Verdict:
    for position, (token, wanted) in enumerate(zip(got, expected, strict=False)):
        if token != wanted:
            return Verdict(name, (len(got),), f"token {position} is {token}, not {wanted}")
    return Verdict(name, (len(got),), None if got == expected else f"expected {len(expected)} tokens")


def _compare_tap(
    name: str, record: Record, reference: Record, yardstick: Record | None, precision: float
) -> Verdict:
    got, expected = record.features.get(name), reference.features[name]
    verdict = Verdict(reference.columns[name].tap, _shape(got))
    if name not in record.features:
        return replace(verdict, problem="missing")
    if verdict.shape != _shape(expected):
        return replace(verdict, problem=f"expected shape {_format_shape(_shape(expected))}")
    if name in reference.positions and record.positions[name].tolist() != reference.positions[name].tolist():
        return replace(verdict, problem="positions differ")
    if got is None or expected is None or not got.numel():
        return verdict
    if not got.isfinite().all():
        return replace(verdict, problem="not finite")

    limits = Errors(precision**0.5, precision**0.5)
    rounded = yardstick.features[name] if yardstick else None
    # Where transformers itself overflows, its error is no measure of anything.
    if rounded is not None and rounded.isfinite().all():
        own = row_errors(rounded, expected)
        limits = Errors(HEADROOM * own.median + precision, HEADROOM * own.worst + precision)
    errors = row_errors(got, expected)
    return replace(
        verdict,
        problem=None if errors.within(limits) else "values differ",
        largest_error=(got.double() - expected.double()).abs().max().item(),
        cosine=torch.cosine_similarity(got.double(), expected.double(), dim=-1).min().item(),
        errors=errors,
        limits=limits,
    )


def _shape(values: torch.Tensor | None) -> tuple[int, ...] | None:
    return None if values is None else tuple(values.shape)


def _format_shape(shape: tuple[int, ...] | None) -> str:
    return "null" if shape is None else str(list(shape))


def verdict_table(verdicts: Sequence[Verdict]) -> list[list[str]]:
    lines = [
        ["tap", "shape", "largest error", "cosine", "median row / limit", "worst row / limit", "verdict"]
    ]
    for verdict in verdicts:
        figures = [""] * 4
        if verdict.errors and verdict.limits:
            figures = [
                f"{verdict.largest_error:.1e}",
                f"{verdict.cosine:.6f}",
                f"{verdict.errors.median:.1e} / {verdict.limits.median:.1e}",
                f"{verdict.errors.worst:.1e} / {verdict.limits.worst:.1e}",
            ]
        outcome = "ok" if verdict.ok else f"MISMATCH: {verdict.problem}"
        lines.append([verdict.name, _format_shape(verdict.shape), *figures, outcome])
    return lines
