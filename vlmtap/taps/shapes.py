"""The shape rules of operations: what each one returns, and which chains are invalid."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from vlmtap.errors import BadRequestError
from vlmtap.taps.parser import POOLS, Op, Slice


@dataclass(frozen=True)
class HeadShape:
    """What planning needs to know about a head, without its weights."""

    inputs: int
    outputs: int
    digest: str
    """A hash of its weights and of every setting that changes its result."""
    trained_on: str | None = None
    """The hook or module path that it was trained on, if its files say. It may be applied only there."""
    decoder_digest: str | None = None
    """A hash of an autoencoder's decoder. None if it has none that writes to the point that it reads."""


@dataclass(frozen=True)
class OpSizes:
    """The model's hidden size and vocabulary size, and the shapes of the user's heads."""

    width: int = 0
    vocabulary: int = 0
    heads: Mapping[str, HeadShape] = field(default_factory=dict)


@dataclass(frozen=True)
class Shape:
    """The shape of a tap's value between two operations."""

    width: int
    columns: Literal["stream", "normed", "vocabulary", "other"]
    """What the columns mean. `+norm` accepts `stream`, and `+logits` accepts `stream` or `normed`."""
    one_row: bool
    indexed: bool = False
    head_size: int | None = None
    """The number of columns of each attention head, if the columns are whole heads side by side."""


def shape_after(op: Op, shape: Shape, op_sizes: OpSizes) -> tuple[Op, Shape]:
    """Check that `op` can be applied, and return it with the shape of its result.

    In the returned operation, negative and open-ended column indices are resolved, and `+heads` has become
    the `+cols` that does the same.
    """
    if op.name in POOLS:
        _require(not shape.one_row, f"{op} has only one row to pool; select more tokens, or drop it")
        return op, replace(shape, one_row=True, indexed=False)
    match op:
        case Op("norm"):
            _require(shape.columns != "normed", "these rows have passed the final norm already; drop +norm")
            _require(shape.columns == "stream", f"+norm takes {_stream(op_sizes)}")
            return op, Shape(shape.width, "normed", shape.one_row)
        case Op("logits"):
            fits = shape.columns in ("stream", "normed")
            _require(fits, f"+logits takes {_stream(op_sizes)}")
            return op, Shape(op_sizes.vocabulary, "vocabulary", shape.one_row)
        case Op("head", (str() as name,)):
            _require(
                name in op_sizes.heads,
                f"the engine has no head {name!r}; give it --head {name}=PATH, or call add_head after load",
            )
            head = op_sizes.heads[name]
            _require(head.inputs == shape.width, f"{op} takes {head.inputs} columns, and gets {shape.width}")
            columns: Literal["stream", "other"] = "stream" if head.outputs == op_sizes.width else "other"
            return op, Shape(head.outputs, columns, shape.one_row)
        case Op("top", (int() as count,)):
            _require(count <= shape.width, f"{op} gets only {shape.width} columns")
            return op, Shape(count, "other", shape.one_row, indexed=True)
        case Op("cols"):
            op, width = _resolve_columns(op, shape)
            return op, replace(shape, width=width, columns="other", head_size=None)
        case Op("heads"):
            op, width = _resolve_heads(op, shape)
            return op, replace(shape, width=width, columns="other")
        case Op("merge"):
            _require(not shape.one_row, f"{op} has only one row to merge; select more tokens, or drop it")
            _require(not shape.indexed, f"{op} cannot average the rows of +topK, whose columns differ")
            _require(shape.width > 1, f"{op} normalises its rows, which leaves only the sign of one column")
        case Op("l2"):
            _require(shape.width > 1, "+l2 of one column leaves only its sign")
        case Op("softmax" | "logsoftmax"):
            _require(shape.width > 1, f"{op} of one column is the same for every row")
            return op, replace(shape, columns="vocabulary" if shape.columns == "vocabulary" else "other")
    return op, replace(shape, columns="stream" if shape.columns == "normed" else shape.columns)


def _resolve_columns(op: Op, shape: Shape) -> tuple[Op, int]:
    """Resolve the indices of `+cols`, and return the operation with its number of columns."""
    if op.span:
        kept = range(shape.width)[op.span.start : op.span.stop]
        _require(bool(kept), f"{op} selects none of the {shape.width} columns")
        return replace(op, span=Slice(kept.start, kept.stop)), len(kept)
    for column in op.args:
        if isinstance(column, str):
            _require(shape.columns == "vocabulary", f"{op} names tokens, so +logits must come before it")
        else:
            _require(-shape.width <= column < shape.width, f"{op} gets only {shape.width} columns")
    columns = tuple(column if isinstance(column, str) else column % shape.width for column in op.args)
    return replace(op, args=columns), len(columns)


def _resolve_heads(op: Op, shape: Shape) -> tuple[Op, int]:
    """Translate `+heads` into `+cols`, and return that with its number of columns."""
    if (size := shape.head_size) is None:
        raise BadRequestError(f"{op} takes whole attention heads, such as the rows of layer.N.q, k, v or z")
    heads = range(shape.width // size)
    if op.span:
        kept = heads[op.span.start : op.span.stop]
        _require(bool(kept), f"{op} selects none of the {len(heads)} heads")
        return Op("cols", span=Slice(kept.start * size, kept.stop * size)), len(kept) * size
    listed = [int(head) for head in op.args]
    _require(all(-len(heads) <= head < len(heads) for head in listed), f"{op} gets only {len(heads)} heads")
    _require(len({heads[head] for head in listed}) == len(listed), f"{op} names a head twice")
    columns = tuple(heads[head] * size + offset for head in listed for offset in range(size))
    return Op("cols", columns), len(columns)


def _stream(op_sizes: OpSizes) -> str:
    return f"whole rows of the residual stream, {op_sizes.width} wide, such as those of layer.N or projector"


def _require(holds: bool, reason: str) -> None:
    if not holds:
        raise BadRequestError(reason)
