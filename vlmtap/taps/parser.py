"""Parses taps, `[NAME=]POINT[:TOKENS[:POOL]][+OP]...`, without knowing the model."""

import ast
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import pairwise

from vlmtap.errors import BadRequestError

DEFAULT_TAP = "final:last"
TAP_FORM = "[NAME=]POINT[:TOKENS[:POOL]][+OP]..."
TOKEN_SELECTIONS = ("last", "last_step", "prompt", "image", "text", "generated", "answer", "before")
PROMPT_SELECTIONS = ("last", "prompt", "image", "text", "answer")
"""The named selections that never keep a generated token."""
IMAGE_SELECTIONS = ("cls", "patches")
NAMED_SELECTIONS = ("all", *TOKEN_SELECTIONS, *IMAGE_SELECTIONS)

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
_POINT = re.compile(r"[A-Za-z_][A-Za-z0-9_.*,-]*")
_SLICE = re.compile(r"(-?[0-9]{1,9})?\.\.(-?[0-9]{1,9})?")
_SAMPLE = re.compile(r"sample([1-9][0-9]{0,8})")
_INDICES = re.compile(r"-?[0-9]{1,9}(\s*,\s*-?[0-9]{1,9})*")
_EACH = re.compile(r"(^|,)\s*each\s*$")
_PLACE = re.compile(r"(?P<point>[^\[]*)(?:\[(?P<queries>.*)\])?", re.DOTALL)
_WITH_ARGUMENT = re.compile(r"(?P<name>\w*)(?:\[(?P<argument>.*)\])?", re.DOTALL)
_QUOTED_OR_CHARACTER = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|.""", re.DOTALL)
_MERGE = re.compile(r"merge([0-9]{1,9})")
_TOP = re.compile(r"top([1-9][0-9]{0,8})")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_OTHER_SELECTIONS = 'A..B, indices such as 3,7,9, sampleK, match["TEXT"] or box[LEFT,TOP,RIGHT,BOTTOM]'
_PLAIN_OPS = ("l2", "mean", "max", "sum", "norm", "logits", "softmax", "logsoftmax")

POOLS = ("mean", "max", "sum")
COMPACT_FORMS = ("half", "int8", "bits")
STORAGE_OPS = ("merge", *COMPACT_FORMS)
"""These end a chain, and the replica applies them to the finished rows."""


@dataclass(frozen=True)
class Slice:
    """`A..B`: a Python slice of the rows selected so far, of a row's columns, or of a model's blocks."""

    start: int | None
    stop: int | None

    @classmethod
    def parse(cls, text: str) -> "Slice | None":
        match = _SLICE.fullmatch(text)
        return cls(*(int(bound) if bound else None for bound in match.groups())) if match else None

    def __str__(self) -> str:
        return "..".join("" if bound is None else str(bound) for bound in (self.start, self.stop))


@dataclass(frozen=True)
class Sample:
    """`sampleK`: a seeded random sample of the rows selected so far, kept in their order."""

    count: int

    def __str__(self) -> str:
        return f"sample{self.count}"


@dataclass(frozen=True)
class Indices:
    """`7`, `-1` or `3,7,9`: those of the rows selected so far."""

    values: tuple[int, ...]

    def __str__(self) -> str:
        return ",".join(map(str, self.values))


@dataclass(frozen=True)
class Match:
    """`match["cat"]`: the prompt's tokens that spell a text, wherever it occurs."""

    text: str

    def __str__(self) -> str:
        return f"match[{json.dumps(self.text, ensure_ascii=False)}]"


@dataclass(frozen=True)
class Box:
    """`box[0,0,0.5,0.5]`: the image rows whose patch has its centre in that part of the upright picture."""

    left: float
    top: float
    right: float
    bottom: float

    def __str__(self) -> str:
        return f"box[{','.join(repr(side).removesuffix('.0') for side in astuple(self))}]"


Selection = str | Slice | Sample | Indices | Match | Box


def keeps_only_prompt(selection: Selection) -> bool:
    """Whether the selection never keeps a generated token."""
    return selection in PROMPT_SELECTIONS or isinstance(selection, Match | Box)


def counts_from_the_end(selection: Selection) -> bool:
    """Whether the rows that it keeps depend on which rows follow them, and so on where generation ends."""
    if isinstance(selection, Slice):
        return min(selection.start or 0, selection.stop or 0) < 0
    if isinstance(selection, Indices):
        return min(selection.values) < 0
    return isinstance(selection, Sample) or selection in ("last_step", "before")


def keeps_one_row(selection: Selection) -> bool:
    if isinstance(selection, Indices):
        return len(selection.values) == 1
    return selection in ("last", "last_step")


@dataclass(frozen=True)
class Op:
    """One operation of a tap, such as `+mean` or `+top5`."""

    name: str
    args: tuple[int | str, ...] = ()
    """The K of `top` or `merge`, the name of a `head`, or what `cols` or `heads` lists."""
    span: Slice | None = None
    """The argument of `cols` or `heads`, if it is a slice."""

    def __str__(self) -> str:
        if self.name in ("cols", "heads"):
            listed = ",".join(json.dumps(column, ensure_ascii=False) for column in self.args)
            return f"+{self.name}[{self.span or listed}]"
        argument = "".join(map(str, self.args))
        return f"+head[{argument}]" if self.name == "head" else f"+{self.name}{argument}"


@dataclass(frozen=True)
class Tap:
    """A parsed tap, as the user wrote it. Empty `selections` mean the point's default."""

    point: str
    selections: tuple[Selection, ...] = ()
    name: str | None = None
    ops: tuple[Op, ...] = ()
    """Every operation in order, starting with the POOL field if there is one."""
    queries: tuple[Selection, ...] = ()
    """For `attention`, the tokens that attend."""
    has_pool_field: bool = False
    """The first operation was written `:mean`, not `+mean`. Stores record a tap as it was written."""
    each_query: bool = False
    """For `attention[QUERIES,each]`: keep the weights of each query, and do not average them."""

    @property
    def plus_ops(self) -> tuple[Op, ...]:
        """The operations that were written with a `+`."""
        return self.ops[1:] if self.has_pool_field else self.ops

    @property
    def one_row(self) -> bool:
        """Whether the result is `[width]` and not `[rows, width]`."""
        pools = any(op.name in POOLS for op in self.ops)
        return pools or (any(map(keeps_one_row, self.selections)) and not self.each_query)

    @property
    def storage_ops(self) -> tuple[Op, ...]:
        """The `+mergeK` and the compact form that end the chain, if it has them."""
        return tuple(op for op in self.ops if op.name in STORAGE_OPS)

    @property
    def without_storage_ops(self) -> "Tap":
        """The tap whose result is merged or rounded."""
        return replace(self, ops=self.ops[: len(self.ops) - len(self.storage_ops)])

    @property
    def compact(self) -> str | None:
        """`half`, `int8` or `bits`, if the chain ends in one of them."""
        return next((op.name for op in self.ops if op.name in COMPACT_FORMS), None)

    @property
    def merge_factor(self) -> int | None:
        """The K of `+mergeK`."""
        return next((int(op.args[0]) for op in self.ops if op.name == "merge"), None)

    @property
    def has_indices(self) -> bool:
        """Whether the result comes with the column indices of a top-k, which no later operation has mixed."""
        mixing = [op.name for op in self.ops if op.name in ("top", "norm", "logits", "head", *POOLS)]
        return mixing[-1:] == ["top"]

    @property
    def heads(self) -> list[str]:
        return [str(op.args[0]) for op in self.ops if op.name == "head"]

    @property
    def column_name(self) -> str:
        return self.name or re.sub(r"[^A-Za-z0-9]+", "_", self.unnamed.replace("-", "m")).strip("_")

    @property
    def unnamed(self) -> str:
        """The tap as text, without `NAME=`. Stores record this spelling."""
        queries = ",".join(filter(None, ("/".join(map(str, self.queries)), "each" * self.each_query)))
        point = f"{self.point}[{queries}]" if queries else self.point
        pool = self.ops[0].name if self.has_pool_field else None
        fields = (point, "/".join(map(str, self.selections)), pool)
        return ":".join(filter(None, fields)) + "".join(map(str, self.plus_ops))

    def __str__(self) -> str:
        return f"{self.name}={self.unnamed}" if self.name else self.unnamed


def is_name(text: str) -> bool:
    """Whether the text can name a column or a head."""
    return bool(_NAME.fullmatch(text))


def is_whole_logits(ops: Sequence[Op], index: int) -> bool:
    """Whether that operation computes the logit of every token. Before `+cols`, it computes only those."""
    return ops[index].name == "logits" and [op.name for op in ops[index + 1 : index + 2]] != ["cols"]


def split_at_pool(ops: Sequence[Op]) -> tuple[tuple[Op, ...], str | None, tuple[Op, ...]]:
    """Return the operations before the pool, the pool's name or None, and the operations after it."""
    for place, op in enumerate(ops):
        if op.name in POOLS:
            return tuple(ops[:place]), op.name, tuple(ops[place + 1 :])
    return tuple(ops), None, ()


def split_outside_brackets(text: str, separator: str) -> list[str]:
    """Split at each `separator` character that is neither inside square brackets nor in a quoted text."""
    parts, start, depth = [], 0, 0
    for found in _QUOTED_OR_CHARACTER.finditer(text):
        depth += (found[0] == "[") - (found[0] == "]")
        if found[0] == separator and not depth:
            parts.append(text[start : found.start()])
            start = found.end()
    return [*parts, text[start:]]


def parse_tap(text: str) -> Tap:
    def refuse(reason: str) -> BadRequestError:
        return BadRequestError(f"tap {text!r}: {reason}")

    head, *written_ops = split_outside_brackets(text.strip(), "+")
    *names, head = split_outside_brackets(head, "=")
    name = "=".join(names) if names else None
    if name is not None and not is_name(name):
        raise refuse("a name starts with a letter and holds only letters, digits and underscores")
    place, *fields = split_outside_brackets(head, ":")
    match = _PLACE.fullmatch(place)
    if not match or not _POINT.fullmatch(point := match["point"]) or len(fields) > 2:
        raise refuse(f"write it as {TAP_FORM}, such as final:last or layer.8:image:mean")
    pool = fields[1] if len(fields) == 2 else None
    if pool not in (None, "mean", "max"):
        raise refuse(f"unknown pool {pool!r}; use mean or max, and +l2 at the end to normalise")
    selections = _parse_selections(fields[0], point, refuse) if fields else ()
    chain, each_query = _EACH.subn("", match["queries"] or "")
    has_queries = match["queries"] is not None and bool(chain or not each_query)
    queries = _parse_selections(chain, point, refuse) if has_queries else ()
    ops = (*([Op(pool)] if pool else []), *(_parse_op(written, refuse) for written in written_ops))
    _check_storage_ops(ops, refuse)
    if each_query and (mixing := [op for op in ops if op.name in (*POOLS, "merge")]):
        raise refuse(f"{mixing[0]} would mix the rows of different queries; drop it, or drop each")
    return Tap(point, selections, name, ops, queries, pool is not None, bool(each_query))


_Refuse = Callable[[str], BadRequestError]


def _parse_selections(chain: str, point: str, refuse: _Refuse) -> tuple[Selection, ...]:
    selections: list[Selection] = []
    for word in split_outside_brackets(chain, "/"):
        call = _WITH_ARGUMENT.fullmatch(word)
        if word in NAMED_SELECTIONS:
            selections.append(word)
        elif rows := Slice.parse(word):
            selections.append(rows)
        elif sample := _SAMPLE.fullmatch(word):
            selections.append(Sample(int(sample[1])))
        elif _INDICES.fullmatch(word):
            selections.append(_parse_indices(word, refuse))
        elif word.startswith("match"):
            if "generated" in selections:
                raise refuse("match finds text in the prompt only; supply the answer, and use answer/match")
            selections.append(_parse_match(_listed(call, "match"), refuse))
        elif word.startswith("box"):
            selections.append(_parse_box(_listed(call, "box"), refuse))
        elif word in ("mean", "max"):
            raise refuse(f"name the tokens before the pool, such as {point}:all:{word}")
        else:
            raise refuse(f"unknown tokens {word!r}; use {', '.join(NAMED_SELECTIONS)}, {_OTHER_SELECTIONS}")
    return tuple(selections)


def _parse_indices(word: str, refuse: _Refuse) -> Indices:
    values = [int(index) for index in word.split(",")]
    # Rows are always in order of position. Sorting here would pair them with the wrong rows of a tensor.
    ordered = sorted(set(values), key=lambda index: (index < 0, index))
    if values != ordered:
        raise refuse(
            f"rows keep their order, so list each index once and in order: {Indices(tuple(ordered))}"
        )
    return Indices(tuple(values))


def _parse_match(listed: list[object], refuse: _Refuse) -> Match:
    if len(listed) != 1 or not isinstance(text := listed[0], str) or not text.strip(" "):
        raise refuse('write it as match["cat"], with one text in quotes; in a shell, quote the whole tap too')
    if _SURROGATE.search(text):
        raise refuse("its text is not valid Unicode; write the characters themselves, not surrogates")
    return Match(text)


def _parse_box(listed: list[object], refuse: _Refuse) -> Box:
    sides = [side for side in listed if isinstance(side, int | float) and not isinstance(side, bool)]
    if len(listed) != 4 or len(sides) != 4 or not all(0 <= side <= 1 for side in sides):
        raise refuse(
            "write it as box[LEFT,TOP,RIGHT,BOTTOM], in fractions of the picture from 0 to 1 and not in "
            "pixels, such as box[0,0,0.5,0.5]"
        )
    box = Box(*(abs(float(side)) for side in sides))
    if box.left >= box.right or box.top >= box.bottom:
        raise refuse(f"{box} is empty; its sides are left, top, right and bottom, not a corner and a size")
    return box


def _listed(call: re.Match[str] | None, name: str) -> list[object]:
    """Return the Python literals in the brackets of `name[...]`, or an empty list if it is malformed."""
    if call is None or call["name"] != name:
        return []
    try:
        listed = ast.literal_eval(f"[{call['argument'] or ''}]")
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return []
    return listed if isinstance(listed, list) else []


def _parse_op(written: str, refuse: _Refuse) -> Op:
    if not (call := _WITH_ARGUMENT.fullmatch(written)):
        raise refuse(f"cannot read {'+' + written!r}; operations come last, each as +OP or +OP[...]")
    name, argument = call["name"], call["argument"]
    if argument is None and name in (*_PLAIN_OPS, *COMPACT_FORMS):
        return Op(name)
    if argument is None and (top := _TOP.fullmatch(name)):
        return Op("top", (int(top[1]),))
    if name.startswith("merge"):
        if argument is not None or not (merge := _MERGE.fullmatch(name)) or int(merge[1]) < 2:
            raise refuse("write it as +mergeK, where K is 2 or more; +merge3 leaves a third of the rows")
        return Op("merge", (int(merge[1]),))
    if name == "head" and argument and is_name(argument):
        return Op(name, (argument,))
    if name == "head" and _INDICES.fullmatch(argument or ""):
        raise refuse(f"+head applies a head that you give; for attention heads, write +heads[{argument}]")
    if name == "head":
        raise refuse("+head takes a name, not a file; write +head[NAME], and give --head NAME=PATH")
    if name not in ("cols", "heads"):
        known = (*_PLAIN_OPS, "topK", "cols[...]", "heads[...]", "mergeK", *COMPACT_FORMS)
        raise refuse(f"unknown operation +{name}; use {', '.join(f'+{op}' for op in known)} or +head[NAME]")
    if span := Slice.parse((argument or "").strip()):
        return Op(name, span=span)
    listed = _listed(call, name)
    args = tuple(one for one in listed if isinstance(one, int | str) and not isinstance(one, bool))
    if name == "heads" and (not listed or any(type(one) is not int for one in listed)):
        raise refuse("write attention heads by number, as +heads[2,5] or +heads[..4]")
    if not args or len(args) != len(listed):
        raise refuse('write columns as +cols[..256], +cols[3,7] or, with the quotes, +cols[" Yes"," No"]')
    if any(isinstance(column, str) and _SURROGATE.search(column) for column in args):
        raise refuse("a token is not valid Unicode; write its characters themselves, not surrogates")
    return Op(name, args)


def _check_storage_ops(ops: Sequence[Op], refuse: _Refuse) -> None:
    for op, following in pairwise(ops):
        if op.name in COMPACT_FORMS:
            raise refuse(
                f"{op} says how the result is stored, so it comes last, and {following} cannot follow"
            )
        if op.name == "merge" and following.name not in COMPACT_FORMS:
            raise refuse(f"only +half, +int8 or +bits can follow {op}; put {following} before it")
