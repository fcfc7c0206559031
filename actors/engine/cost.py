"""Estimates what a request's taps cost, so that one request cannot keep a shared engine to itself.

Costs are in multiply-adds of a matrix product.
"""

import math
from collections.abc import Sequence

from vlmtap.actors.engine.bundles import Attention, Bundle, Logprobs
from vlmtap.actors.rank.operations import projection_length
from vlmtap.catalog import Catalog
from vlmtap.shapes import Readouts, Shape
from vlmtap.taps import Op

_ELEMENT_COST = 256
"""Reading and writing a value takes about as long as so many multiply-adds, on a CPU and on a GPU."""


def prompt_cost(catalog: Catalog, tokens: int) -> int:
    """Of running the decoder and its output head on so many tokens. A block has about 12 width² weights."""
    width, vocabulary = catalog.readouts.width, catalog.readouts.vocabulary
    return tokens * width * (12 * catalog.block_counts["layer"] * width + vocabulary)


def taps_cost(bundles: Sequence[Bundle], readouts: Readouts, tokens: int) -> int:
    """`tokens` is the request's length if it generates all that it may."""
    total = 0
    projections: dict[object, int] = {}
    for bundle in bundles:
        bound, points = bundle.bound, len(bundle.points)
        rows = sum(len(gather.positions) for gather in bundle.gathers)
        if isinstance(bundle, Logprobs):
            total += rows * readouts.vocabulary * (readouts.width + 2 * _ELEMENT_COST)
        elif isinstance(bundle, Attention):
            total += points * rows * tokens * (readouts.width + 3 * _ELEMENT_COST * bound.point.width)
            rows = tokens
        costs = _chain_costs(bound.ops, bound.shapes, rows)
        shared = projection_length(bound.ops)
        total += points * (rows * bound.point.width + sum(costs[shared:]))
        # The ranks run a projection once for all the chains that start with it on the same rows.
        wants = tuple((gather.want.rows, gather.want.ops[:shared]) for gather in bundle.gathers)
        on_ranks = len(bundle.late) <= len(bound.ops) - shared
        for point in bundle.points:
            projections[point, wants, None if on_ranks else bundle] = sum(costs[:shared])
    return total + sum(projections.values())


def _chain_costs(ops: Sequence[Op], shapes: Sequence[Shape], rows: int) -> list[int]:
    costs, widths = [], [shape.width for shape in shapes]
    for place, op in enumerate(ops):
        if op.name == "logits" and place + 1 < len(ops) and ops[place + 1].name == "cols":
            widths[place + 1] = widths[place + 2]  # Only those columns are computed.
        inputs, outputs = widths[place], widths[place + 1]
        if op.name in ("logits", "head"):
            cost = inputs * outputs
        elif op.name == "top":
            cost = _ELEMENT_COST * (inputs + int(outputs * math.log2(outputs)))
        else:
            cost = _ELEMENT_COST * max(inputs, outputs)
        costs.append(cost * (1 if shapes[place].one_row else rows))
    return costs
