"""Estimates the work of a request's taps and edits, so that one request cannot monopolise a shared engine.

The unit of cost is one multiply-add of a matrix product.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from vlmtap.actors.engine.tap_groups import AttentionGroup, LogprobGroup, TapGroup
from vlmtap.actors.protocol import BlockSpec, CapturePlan, ClampSpec, SubspaceSpec
from vlmtap.actors.worker.operations import projection_length
from vlmtap.taps.parser import Op, is_whole_logits
from vlmtap.taps.shapes import OpSizes, Shape
from vlmtap.types.catalog import Catalog, Point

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


def edits_cost(capture_plan: CapturePlan, points: Mapping[str, Point], op_sizes: OpSizes) -> int:
    """The cost of a request's blocks, subspaces and clamps. Its other edits only pass over their rows."""
    total, blocked = 0, defaultdict(list)
    for spec in capture_plan.changes:
        positions = np.frombuffer(capture_plan.blobs[spec.rows], np.int64)
        if isinstance(spec, BlockSpec):
            blocked[spec.point].append(positions)
        elif isinstance(spec, SubspaceSpec):
            total += 2 * len(positions) * np.frombuffer(capture_plan.blobs[spec.basis], np.float32).size
        elif isinstance(spec, ClampSpec):
            head = op_sizes.heads[spec.head]
            total += len(positions) * head.inputs * head.outputs
    for point, queries in blocked.items():
        # A query is computed once for all the blocks of its layer, with every key up to its own position.
        pairs = int((np.unique(np.concatenate(queries)) + 1).sum())
        total += pairs * (2 * op_sizes.width + points[point].width * (3 * _ELEMENT_COST + len(queries)))
    return total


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
