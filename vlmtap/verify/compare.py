"""Compares an engine's record with the reference's. docs/verify.md explains the limits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from vlmtap.taps.parser import Op, parse_tap
from vlmtap.types.catalog import LOGPROB
from vlmtap.types.distance import RowErrors, row_errors
from vlmtap.types.record import Record
from vlmtap.types.settings import DType
from vlmtap.verify.replay import Replay

HEADROOM = 3
"""The engine's error may be this many times transformers' own error in the same 16-bit dtype."""


@dataclass(frozen=True)
class Comparison:
    """The result of comparing one tap, or one list of tokens. `problem` is None if it passed."""

    name: str
    shape: tuple[int, ...] | None
    problem: str | None = None
    largest_error: float | None = None
    """The largest absolute error of any element."""
    cosine: float | None = None
    """The lowest cosine similarity of any row."""
    errors: RowErrors | None = None
    limits: RowErrors | None = None

    @property
    def ok(self) -> bool:
        return self.problem is None


def compare(
    record: Record, reference: Replay, dtype: DType, yardstick: Replay | None = None
) -> list[Comparison]:
    """Compare the prompt's tokens, the output's tokens and each of the reference's taps.

    `reference` is computed in float32. `yardstick` is the same replay in `dtype`, and its error sets the
    limits. Without it, each row's relative error must be within the square root of that dtype's epsilon.
    """
    precision = torch.finfo(getattr(torch, dtype)).eps
    return [
        _compare_tokens("prompt tokens", record.prompt_token_ids, reference.prompt_token_ids),
        _compare_tokens("output tokens", record.output_token_ids, reference.output_token_ids),
        *(_compare_tap(name, record, reference, yardstick, precision) for name in reference.features),
    ]


def _compare_tokens(name: str, got: list[int], expected: list[int]) -> Comparison:
    for position, (token, wanted) in enumerate(zip(got, expected, strict=False)):
        if token != wanted:
            return Comparison(name, (len(got),), f"token {position} is {token}, not {wanted}")
    return Comparison(name, (len(got),), None if got == expected else f"expected {len(expected)} tokens")


def _compare_tap(
    name: str, record: Record, reference: Replay, yardstick: Replay | None, precision: float
) -> Comparison:
    got, expected = record.features.get(name), reference.features[name]
    comparison = Comparison(reference.columns[name].tap, _shape(got))
    if name not in record.features:
        return replace(comparison, problem="missing")
    if comparison.shape != _shape(expected):
        return replace(comparison, problem=f"expected shape {_format_shape(_shape(expected))}")
    if name in reference.positions and record.positions[name].tolist() != reference.positions[name].tolist():
        return replace(comparison, problem="positions differ")
    if got is None or expected is None or not got.numel():
        return comparison
    if not got.isfinite().all():
        return replace(comparison, problem="not finite")

    # A token that is all but certain has a log-probability near 0, of which rounding leaves few digits.
    tap = parse_tap(reference.columns[name].tap)
    norm_floor = float(tap.point == LOGPROB or Op("logsoftmax") in tap.ops)
    limits = _limits(yardstick.features[name] if yardstick else None, expected, precision, norm_floor)
    errors = row_errors(got, expected, norm_floor)
    problem = None if errors.within(limits) else "values differ"
    if name in reference.indices and not _same_indices(
        name, record, reference, yardstick, precision, norm_floor
    ):
        problem = problem or "indices differ"
    cosines = torch.cosine_similarity(got.double(), expected.double(), dim=-1)
    return replace(
        comparison,
        problem=problem,
        largest_error=(got.double() - expected.double()).abs().max().item(),
        cosine=cosines.masked_fill((got == expected).all(-1), 1).min().item(),  # Zero rows match too.
        errors=errors,
        limits=limits,
    )


def _limits(
    rounded: torch.Tensor | None, expected: torch.Tensor, precision: float, norm_floor: float
) -> RowErrors:
    # If transformers itself overflows, its error cannot set a limit.
    if rounded is None or not rounded.isfinite().all():
        return RowErrors(precision**0.5, precision**0.5)
    own = row_errors(rounded, expected, norm_floor)
    return RowErrors(HEADROOM * own.median + precision, HEADROOM * own.worst + precision)


def _same_indices(
    name: str,
    record: Record,
    reference: Replay,
    yardstick: Replay | None,
    precision: float,
    norm_floor: float,
) -> bool:
    """Whether the top-k indices agree. Columns may swap if their reference values are within rounding."""
    got, expected = record.indices.get(name), reference.indices[name]
    if got is None or name not in reference.ranked:
        return got is not None and torch.equal(got, expected)
    claimed, largest = reference.ranked[name]
    limits = _limits(yardstick.ranked[name][0] if yardstick else None, claimed, precision, norm_floor)
    # Two values swap if each is off by half of their difference, so the limits are doubled.
    close = row_errors(claimed, largest, norm_floor).within(RowErrors(2 * limits.median, 2 * limits.worst))
    return close and torch.equal(_repeats(got), _repeats(expected))


def _repeats(columns: torch.Tensor) -> torch.Tensor:
    """Count the duplicate indices in each row."""
    return (columns.sort().values.diff() == 0).sum(-1)


def _shape(values: torch.Tensor | None) -> tuple[int, ...] | None:
    return None if values is None else tuple(values.shape)


def _format_shape(shape: tuple[int, ...] | None) -> str:
    return "null" if shape is None else str(list(shape))


def comparison_table(comparisons: Sequence[Comparison]) -> list[list[str]]:
    lines = [
        ["tap", "shape", "largest error", "cosine", "median row / limit", "worst row / limit", "verdict"]
    ]
    for comparison in comparisons:
        figures = [""] * 4
        if comparison.errors and comparison.limits:
            figures = [
                f"{comparison.largest_error:.1e}",
                f"{comparison.cosine:.6f}",
                f"{comparison.errors.median:.1e} / {comparison.limits.median:.1e}",
                f"{comparison.errors.worst:.1e} / {comparison.limits.worst:.1e}",
            ]
        outcome = "ok" if comparison.ok else f"MISMATCH: {comparison.problem}"
        lines.append([comparison.name, _format_shape(comparison.shape), *figures, outcome])
    return lines
