"""Estimates the work of a request's taps, so that one request cannot monopolise a shared engine.

The unit of cost is one multiply-add of a matrix product.
"""

import math
from collections.abc import Sequence

from vlmtap.actors.engine.tap_groups import AttentionGroup, LogprobGroup, TapGroup
from vlmtap.actors.worker.operations import projection_length
from vlmtap.taps.parser import Op, is_whole_logits
from vlmtap.taps.shapes import OpSizes, Shape
from vlmtap.types.catalog import Catalog

_ELEMENT_COST = 256
"""The cost of reading and writing one value, which is about the same on a CPU and on a GPU."""


def prompt_cost(catalog: Catalog, tokens: int) -> int:
    """The cost of running the decoder and its output head on `tokens`.

    A block has about 12 width² weights.
    """
    width, vocabulary = catalog.op_sizes.width, catalog.op_sizes.vocabulary
    return tokens * width * (12 * catalog.block_counts["layer"] * width + vocabulary)


def taps_cost(tap_groups: Sequence[TapGroup], op_sizes: OpSizes, max_new_tokens: int) -> int:
    """The cost of a request's taps."""
    total = 0
    projections: dict[object, int] = {}
    for tap_group in tap_groups:
        bound, points = tap_group.bound, len(tap_group.points)
        rows = sum(len(accumulator.positions) for accumulator in tap_group.accumulators)
        if isinstance(tap_group, LogprobGroup):
            total += rows * op_sizes.vocabulary * (op_sizes.width + 2 * _ELEMENT_COST)
        elif isinstance(tap_group, AttentionGroup):
            keys = tap_group.end(max_new_tokens)
            total += points * rows * keys * (op_sizes.width + 3 * _ELEMENT_COST * bound.point.width)
            rows = max(keys, tap_group.row_count(max_new_tokens))
        costs = _chain_costs(bound.ops, bound.shapes, rows)
        if bound.tap.merge_factor:  # Clustering compares every pair of rows.
            total += points * rows**2 * (2 * bound.column.width + 8 * _ELEMENT_COST)
        shared = projection_length(bound.ops)
        total += points * (rows * bound.point.width + sum(costs[shared:]))
        # The ranks run a projection once for all the chains that start with it on the same rows.
        specs = tuple(
            (accumulator.spec.rows, accumulator.spec.ops[:shared]) for accumulator in tap_group.accumulators
        )
        on_ranks = len(tap_group.deferred_ops) <= len(bound.ops) - shared
        for point in tap_group.points:
            projections[point, specs, None if on_ranks else tap_group] = sum(costs[:shared])
    return total + sum(projections.values())


def _chain_costs(ops: Sequence[Op], shapes: Sequence[Shape], rows: int) -> list[int]:
    """The cost of each operation of one tap, on `rows` rows of one point."""
    costs, widths = [], [shape.width for shape in shapes]
    for index, op in enumerate(ops):
        if op.name == "logits" and not is_whole_logits(ops, index):
            widths[index + 1] = widths[index + 2]  # Only those columns are computed.
        inputs, outputs = widths[index], widths[index + 1]
        if op.name in ("logits", "head"):
            cost = inputs * outputs
        elif op.name == "top":
            cost = _ELEMENT_COST * (inputs + int(outputs * math.log2(outputs)))
        else:
            cost = _ELEMENT_COST * max(inputs, outputs)
        costs.append(cost * (1 if shapes[index].one_row else rows))
    return costs
