"""The catalog of one model's points, which resolves taps and edits against that model."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from vlmtap.errors import BadRequestError
from vlmtap.taps.edits import Edit, Tensors, named_tensors, parse_edit, tensor_digest
from vlmtap.taps.head_points import check_head_point
from vlmtap.taps.parser import (
    DEFAULT_TAP,
    IMAGE_SELECTIONS,
    TOKEN_SELECTIONS,
    Box,
    Match,
    Op,
    Slice,
    Tap,
    parse_tap,
)
from vlmtap.taps.shapes import OpSizes, Shape, shape_after
from vlmtap.types.embedding import EmbeddingRecipe
from vlmtap.types.recipe import Recipe
from vlmtap.types.record import Column
from vlmtap.types.score import ScoreRecipe
from vlmtap.types.settings import DType

LOGPROB = "logprob"
RESERVED_COLUMNS = ("id", "prompt_token_ids", "output_token_ids", "output_text", "meta")

_BLOCKS = re.compile(
    r"(?P<stack>layer|vision|.+?\.(?:layers?|blocks))\.(?P<index>[-0-9.*,]+?)(?P<part>\.[A-Za-z_].*)?"
)
_OTHER_SPACES = re.compile(r"vision\..*|layer\.\d+\.([qkvz]|router)")
"""These may be as wide as the residual stream, but their columns are not its columns."""


@dataclass(frozen=True)
class Point:
    """A place in the model whose output can be captured."""

    name: str
    width: int
    per_token: bool
    """True if it has a row for each decoder token, and False if its rows belong to images."""
    listed: bool = True
    """False for a point that can be named only by its module path."""
    editable: bool = False
    units: int = 1
    """The number of indivisible column groups, such as attention heads, that ranks can split it into."""
    head_size: int | None = None
    """If its columns are attention heads side by side, the number of columns that each head has."""

    @property
    def is_attention(self) -> bool:
        return self.name.endswith(".attention")


@dataclass(frozen=True)
class BoundTap:
    """A tap on one point of one model, with its defaults filled in."""

    tap: Tap
    point: Point
    column: Column
    ops: tuple[Op, ...] = ()
    """The tap's operations up to any `+mergeK` or compact form, with their column indices resolved."""
    shapes: tuple[Shape, ...] = ()
    """The shape before each of `ops`, and after the last."""
    recipe: Recipe | None = None
    """Set if the user tapped `embedding` or `score`. `tap` is then the one that the authors define."""
    normalises: bool = False
    """The tap's only `+OP` is `+l2`, which is then left out of `ops`.

    The rows leave the ranks in the model's dtype, and the replica normalises them in float64.
    """
    computed_dtype: DType = "float32"
    """The dtype of the result of `ops`. It is the column's, unless the result is merged or rounded."""

    @property
    def reads_head(self) -> bool:
        """Whether it needs the model's output head."""
        return self.point.name == LOGPROB or Op("logits") in self.ops

    @cached_property
    def kind(self) -> str:
        """A key that is equal for taps which differ only in their block."""
        tap = replace(self.tap, point=re.sub(r"[0-9]+", "", self.point.name))
        return f"{self.point.width} {self.point.units} {self.computed_dtype} {tap.unnamed}"


@dataclass(frozen=True)
class BoundEdit:
    """An edit of one point of one model."""

    edit: Edit
    point: Point
    columns: np.ndarray | None = field(default=None, compare=False)
    """The columns that it changes, in the order in which they were named. None means all of them."""

    def values(self, tensors: Tensors) -> np.ndarray:
        """Return its tensor as `[rows, changed columns]`."""
        return self.edit.values(tensors, self.point.width, self.columns)

    def removes_subspace(self, tensors: Tensors) -> bool:
        """Whether it is an `+ablate` that takes a matrix product over whole rows, which ranks must gather."""
        return self.edit.change == "ablate" and (self.point.units > 1 or len(self.values(tensors)) > 1)

    def needs_eager_decoder(self, tensors: Tensors) -> bool:
        """Whether it edits the decoder in a way that the slots of a compiled graph cannot express."""
        return self.point.per_token and (
            self.edit.change in ("block", "clamp") or self.removes_subspace(tensors)
        )


@dataclass(frozen=True)
class EditCapacity:
    """How many edits one request can make in a compiled decoder, whose graph has fixed slots for them."""

    slots: dict[str, int]
    """The number of edits at each point."""
    patches: int
    """How many of the edits may have a different vector for each row, as activation patching does."""

    @classmethod
    def needed_by(cls, edits: Sequence[BoundEdit], tensors: Tensors) -> "EditCapacity":
        inside = [one for one in edits if one.point.per_token]
        patches = sum(len(one.values(tensors)) > 1 for one in inside)
        return cls(dict(Counter(one.point.name for one in inside)), patches)

    def check(self, needed: "EditCapacity") -> None:
        counts = [(self.slots.get(name, 0), count, f"of {name}") for name, count in needed.slots.items()]
        for most, count, kind in (
            *counts,
            (self.patches, needed.patches, "that have a tensor of several rows"),
        ):
            if count > most:
                raise BadRequestError(
                    f"this engine is compiled with room for {most} edits {kind}, not {count}; "
                    "start it with each such --edit"
                )


@dataclass(frozen=True)
class Catalog:
    """The points that a model or an engine offers, and the reasons why it lacks others."""

    model: str
    revision: str | None
    dtype: DType
    points: dict[str, Point]
    block_counts: dict[str, int]
    """The number of blocks in `layer`, in `vision`, and under each module path that names one of the two."""
    aliases: dict[str, str] = field(default_factory=dict)
    """Maps module paths to point names."""
    refusals: dict[str, str] = field(default_factory=dict)
    """Maps a regular expression for points or module paths to the reason why they cannot be tapped."""
    op_sizes: OpSizes = field(default_factory=OpSizes)
    edit_capacity: EditCapacity | None = None
    only_editable: dict[str, Point] = field(default_factory=dict)
    """The points that a compiled engine can edit, even if it cannot tap them."""
    recipe: Recipe | None = None
    """How the model's authors compute its `embedding` or its `score`, if it has either."""
    default_tap: str = DEFAULT_TAP
    deepstack_blocks: int = 0
    """How many of the first decoder blocks have image features added to their output, as in Qwen3-VL."""

    @property
    def embedding(self) -> EmbeddingRecipe | None:
        return self.recipe if isinstance(self.recipe, EmbeddingRecipe) else None

    @property
    def score(self) -> ScoreRecipe | None:
        return self.recipe if isinstance(self.recipe, ScoreRecipe) else None

    @property
    def head_digests(self) -> dict[str, str]:
        """For each head, a digest of what `+head` uses."""
        return {name: head.digest for name, head in self.op_sizes.heads.items()}

    @property
    def clamp_digests(self) -> dict[str, str]:
        """For each head that has a decoder, a digest of what `+clamp` uses."""
        heads = self.op_sizes.heads.items()
        return {name: head.digest + head.decoder_digest for name, head in heads if head.decoder_digest}

    @property
    def architecture(self) -> dict[str, int]:
        """What a store records of the model's shape, for exports that have no access to the model."""
        return {
            "decoder_blocks": self.block_counts.get("layer", 0),
            "deepstack_blocks": self.deepstack_blocks,
        }

    def bind(self, taps: Iterable[str]) -> tuple[BoundTap, ...]:
        """Parse and check taps, and return one bound tap for each column. Ranges of blocks are expanded."""
        bound = [self._bind(tap) for text in taps for tap in self._expand(parse_tap(text))]
        if not bound:
            raise BadRequestError("give at least one tap, such as final:last")
        # DuckDB, among other readers, ignores the case of column names.
        owners = dict.fromkeys(RESERVED_COLUMNS, "a column of the store")
        for one in bound:
            name = one.column.name
            if name.lower() in owners:
                raise BadRequestError(
                    f"tap '{one.tap}' and {owners[name.lower()]} are both named {name!r}; "
                    "drop one, or rename it with NAME="
                )
            owners[name.lower()] = f"tap '{one.tap}'"
        return tuple(bound)

    def bind_edits(
        self, edits: Sequence[str], tensors: Tensors, max_new_tokens: int = 0
    ) -> tuple[BoundEdit, ...]:
        """Parse and check edits, and return one bound edit for each point. Ranges of blocks are expanded."""
        if not edits:
            return ()
        bound, whole = [], replace(self, points=self.points | self.only_editable)
        for edit in map(parse_edit, edits):
            blocks = edit.change == "block"
            if blocks and self.edit_capacity is not None:
                raise _needs_eager(edit)
            place = replace(edit.place, queries=edit.place.queries or (("all",) if blocks else ()))
            try:
                places = [whole._bind(_all_by_default(one)) for one in self._expand(place)]
            except BadRequestError as error:
                raise BadRequestError(f"edit '{edit}': {str(error).partition(': ')[2]}") from None
            if not (places[0].point.editable or blocks) or places[0].recipe:
                names = (point.name for point in whole.points.values() if point.editable and point.listed)
                editable = ", ".join(dict.fromkeys(re.sub(r"\.\d+", ".N", name) for name in names))
                raise BadRequestError(
                    f"edit '{edit}': {edit.place.point} cannot be edited; in {self.model} you can edit "
                    f"{editable or 'no point that this engine was started with'}"
                )
            # The last token sampled is never fed back.
            if max_new_tokens > 1 and places[0].point.per_token and edit.needs_the_end:
                raise BadRequestError(
                    f"edit '{edit}': which rows these are depends on where generation ends; "
                    "count from the start, or select prompt first"
                )
            bound += [whole._bind_edit(replace(edit, place=one.tap), one.point) for one in places]
        for one in bound:
            one.values(tensors)
            if self.edit_capacity is not None and one.needs_eager_decoder(tensors):
                raise _needs_eager(one.edit)
        if self.edit_capacity is not None:
            self.edit_capacity.check(EditCapacity.needed_by(bound, tensors))
        return tuple(bound)

    def can_compile(self, edits: Sequence[str], tensors: Tensors) -> bool:
        """Whether a compiled decoder can make all of these edits."""
        return not any(bound.needs_eager_decoder(tensors) for bound in self.bind_edits(edits, tensors))

    def recorded(self, taps: Iterable[str], edits: Sequence[str], tensors: Tensors) -> dict[str, Any]:
        """The heads and edits that these features depend on, as a store records them."""
        bound_taps = self.bind(taps)
        bound_edits = self.bind_edits(edits, tensors)
        clamped = {bound.edit.head for bound in bound_edits if bound.edit.head}
        used = {name for bound in bound_taps for name in bound.tap.heads} | clamped
        settings = {
            "embedding": next((bound.recipe.digest for bound in bound_taps if bound.recipe), None),
            "heads": {name: self.op_sizes.heads[name].digest for name in sorted(used)},
            "edits": [str(bound.edit) for bound in bound_edits],
            "clamped_heads": {name: self.clamp_digests[name] for name in sorted(clamped)},
            "tensors": {
                name: tensor_digest(values) for name, values in named_tensors(edits, tensors).items()
            },
        }
        return {name: value for name, value in settings.items() if value}

    def _bind_edit(self, edit: Edit, point: Point) -> BoundEdit:
        try:
            if edit.head is not None:
                self._check_clamp(edit.head, edit.latent or 0, point)
            return BoundEdit(edit, point, self._edited_columns(edit, point))
        except BadRequestError as error:
            raise BadRequestError(f"edit '{edit}': {error}") from None

    def _edited_columns(self, edit: Edit, point: Point) -> np.ndarray | None:
        if not edit.columns:
            return None
        columns, shape = np.arange(point.width), Shape(point.width, "other", False, head_size=point.head_size)
        for written in edit.columns:
            op, shape = shape_after(written, shape, self.op_sizes)
            columns = columns[op.span.start : op.span.stop] if op.span else columns[np.array(op.args)]
            if len(np.unique(columns)) < len(columns):
                raise BadRequestError(f"{written} names a column twice")
        return columns

    def _check_clamp(self, name: str, latent: int, point: Point) -> None:
        shape_after(Op("head", (name,)), Shape(point.width, "other", False), self.op_sizes)
        head = self.op_sizes.heads[name]
        if head.decoder_digest is None:
            raise BadRequestError(
                f"the head {name} has no decoder that writes to the point that it reads; +clamp needs an "
                "autoencoder's files with their decoder, not a linear layer or a transcoder"
            )
        if latent >= head.outputs:
            raise BadRequestError(f"the head {name} has only the latents 0 to {head.outputs - 1}")
        check_head_point(name, head, point.name, self.points, self.aliases)

    def _expand(self, tap: Tap) -> list[Tap]:
        """Expand `layer.*`, `layer.3,7` or `layer.8..24` into one tap for each block."""
        match = _BLOCKS.fullmatch(tap.point)
        if not match or match["stack"] not in self.block_counts:
            return [tap]
        span = Slice(None, None) if match["index"] == "*" else Slice.parse(match["index"])
        count = self.block_counts[match["stack"]]
        blocks: Sequence[int]
        if span is not None:
            blocks = range(count)[span.start : span.stop]
        elif re.fullmatch(r"-?\d{1,9}(,-?\d{1,9})+", match["index"]):
            blocks = [n + count if -count <= n < 0 else n for n in map(int, match["index"].split(","))]
        else:
            return [tap]
        if not blocks:
            raise BadRequestError(f"tap '{tap}' selects none of the model's {count} blocks")
        part = match["part"] or ""
        return [
            replace(tap, point=f"{match['stack']}.{block}{part}", name=tap.name and f"{tap.name}_{block}")
            for block in blocks
        ]

    def _bind(self, tap: Tap) -> BoundTap:
        if self.recipe and tap.point in self.recipe.spellings:
            bound = self._bind_point(self.recipe.expand(tap), normalises=False)
            column = replace(bound.column, name=tap.column_name, tap=tap.unnamed)
            return replace(bound, column=column, recipe=self.recipe)
        return self._bind_point(tap, normalises=tap.without_storage_ops.plus_ops == (Op("l2"),))

    def _bind_point(self, tap: Tap, normalises: bool) -> BoundTap:
        """Bind a tap of one real point, filling in its default selections."""
        point = self._find(tap)
        if point.is_attention:
            tap = replace(
                _all_by_default(tap), queries=tap.queries or ("last" if point.per_token else "all",)
            )
        elif tap.queries or tap.each_query:
            raise BadRequestError(
                f"tap '{tap}': only layer.N.attention and vision.N.attention take [QUERIES]"
            )
        tap = replace(tap, selections=tap.selections or ("last" if point.per_token else "all",))
        foreign: tuple[str, ...] = IMAGE_SELECTIONS
        own: tuple[str, ...] = TOKEN_SELECTIONS
        if not point.per_token:
            foreign, own = own, foreign
        for selection in (*tap.selections, *tap.queries):
            if selection in foreign:
                raise BadRequestError(
                    f"tap '{tap}': {selection} does not apply to {tap.point}; "
                    f"use all, {', '.join(own)}, A..B or sampleK"
                )
            if isinstance(selection, Match) and not point.per_token:
                raise BadRequestError(
                    f"tap '{tap}': the rows of {tap.point} are patches, which spell no text"
                )
        if point.name == LOGPROB and any(one == "image" or isinstance(one, Box) for one in tap.selections):
            raise BadRequestError(f"tap '{tap}': the tokens that an image fills have no probability")
        ops, shapes = self._chain(tap, point)
        count = len(ops) - len(tap.storage_ops) - normalises
        ops, shapes = ops[:count], shapes[: count + 1]
        computed = tap.one_row or ops or point.is_attention or point.name == LOGPROB
        computed_dtype: DType = "float32" if computed else self.dtype
        dtype: DType = (
            "float16" if tap.compact == "half" else "float32" if tap.storage_ops else computed_dtype
        )
        column = Column(tap.column_name, tap.unnamed, shapes[-1].width, dtype, tap.one_row, point.per_token)
        return BoundTap(tap, point, column, ops, shapes, normalises=normalises, computed_dtype=computed_dtype)

    def _chain(self, tap: Tap, point: Point) -> tuple[tuple[Op, ...], tuple[Shape, ...]]:
        """Check the tap's operations, and return them with the shapes between them."""
        # A POOL field is allowed on a single row, as in final:last:mean, where +mean is refused.
        one_row = not tap.has_pool_field and replace(tap, ops=()).one_row
        shape = Shape(point.width, "other", one_row, head_size=point.head_size)
        if point.width == self.op_sizes.width and not _OTHER_SPACES.fullmatch(point.name):
            shape = replace(shape, columns="normed" if point.name == "final" else "stream")
        ops, shapes = [], [shape]
        try:
            for op in tap.ops:
                op, shape = shape_after(op, shape, self.op_sizes)
                ops.append(op)
                shapes.append(shape)
            for name in tap.heads:
                check_head_point(name, self.op_sizes.heads[name], point.name, self.points, self.aliases)
        except BadRequestError as error:
            raise BadRequestError(f"tap '{tap}': {error}") from None
        return tuple(ops), tuple(shapes)

    def _find(self, tap: Tap) -> Point:
        """Return the point that the tap names, or raise BadRequestError with the reason why there is none."""
        name = tap.point
        match = _BLOCKS.fullmatch(name)
        if match and match["stack"] in self.block_counts and re.fullmatch(r"-?\d{1,9}", match["index"]):
            count, index = self.block_counts[match["stack"]], int(match["index"])
            if not -count <= index < count:
                raise BadRequestError(
                    f"tap '{tap}': {match['stack']} has {count} blocks; "
                    f"use 0 to {count - 1}, or -1 for the last"
                )
            name = f"{match['stack']}.{index % count}{match['part'] or ''}"
        by_path, name = name in self.aliases, self.aliases.get(name, name)
        if name in self.points and (by_path or self.points[name].listed):
            return self.points[name]
        for pattern, reason in self.refusals.items():
            if re.fullmatch(pattern, name):
                raise BadRequestError(f"tap '{tap}': {reason}")
        if path := next((path for path, point in self.aliases.items() if point == name), None):
            raise BadRequestError(
                f"tap '{tap}': {self.model} has no such point by that name; write its module path, {path}"
            )
        listed = [point.name for point in self.points.values() if point.listed]
        close = difflib.get_close_matches(name, [*listed, *self.aliases], n=1)
        hint = f"did you mean {close[0]}? " if close else ""
        raise BadRequestError(
            f"tap '{tap}': {self.model} has no such point or module whose rows can be attributed to a "
            f"request; {hint}`vlmtap taps` lists its points"
        )


def _needs_eager(edit: Edit) -> BadRequestError:
    return BadRequestError(
        f"edit '{edit}': this engine is compiled, and this edit needs one that is not; "
        "start it with such an --edit, or with --engine-arg enforce_eager=true"
    )


def _all_by_default(tap: Tap) -> Tap:
    return replace(tap, selections=tap.selections or ("all",))
