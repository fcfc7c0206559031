"""Parses taps, `[NAME=]POINT[:TOKENS[:POOL]][+OP]...`, without knowing the model."""

import ast
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vlmtap.errors import BadRequestError

DEFAULT_TAP = "final:last"
TAP_FORM = "[NAME=]POINT[:TOKENS[:POOL]][+OP]..."
TOKEN_SELECTIONS = ("last", "last_step", "prompt", "image", "text", "generated", "answer", "before")
PROMPT_SELECTIONS = ("last", "prompt", "image", "text", "answer")
"""The selections that never keep a generated token."""
IMAGE_SELECTIONS = ("cls", "patches")
NAMED_SELECTIONS = ("all", *TOKEN_SELECTIONS, *IMAGE_SELECTIONS)

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
_POINT = re.compile(r"[A-Za-z_][A-Za-z0-9_.*,-]*")
_SLICE = re.compile(r"(-?[0-9]{1,9})?\.\.(-?[0-9]{1,9})?")
_SAMPLE = re.compile(r"sample([1-9][0-9]{0,8})")
_TAP = re.compile(
    r"(?:(?P<name>[^\[+]*)=)?(?P<point>[^:+\[]*)(?:\[(?P<queries>[^\]]*)\])?(?::(?P<fields>[^+]*))?(?P<ops>\+.*)?",
    re.DOTALL,
)
_OP = re.compile(r"""\+(\w*)(?:\[((?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^\]"'])*)\])?""", re.DOTALL)
_TOP = re.compile(r"top([1-9][0-9]{0,8})")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_PLAIN_OPS = ("l2", "mean", "max", "sum", "norm", "logits", "softmax", "logsoftmax")

POOLS = ("mean", "max", "sum")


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


Selection = str | Slice | Sample


@dataclass(frozen=True)
class Op:
    """One operation of a tap, such as `+mean` or `+top5`."""

    name: str
    args: tuple[int | str, ...] = ()
    """The K of `top`, the name of a `head`, or the numbers and tokens of `cols`."""
    span: Slice | None = None
    """The columns of `cols`, if they are a slice."""

    def __str__(self) -> str:
        if self.name == "cols":
            listed = ",".join(json.dumps(column, ensure_ascii=False) for column in self.args)
            return f"+cols[{self.span or listed}]"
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

    @property
    def plus_ops(self) -> tuple[Op, ...]:
        """The operations that were written with a `+`."""
        return self.ops[1:] if self.has_pool_field else self.ops

    @property
    def one_row(self) -> bool:
        """Whether the result is `[width]` and not `[rows, width]`."""
        pools = any(op.name in POOLS for op in self.ops)
        return pools or "last" in self.selections or "last_step" in self.selections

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
        point = f"{self.point}[{'/'.join(map(str, self.queries))}]" if self.queries else self.point
        pool = self.ops[0].name if self.has_pool_field else None
        fields = (point, "/".join(map(str, self.selections)), pool)
        return ":".join(filter(None, fields)) + "".join(map(str, self.plus_ops))

    def __str__(self) -> str:
        return f"{self.name}={self.unnamed}" if self.name else self.unnamed


def is_whole_logits(ops: Sequence[Op], index: int) -> bool:
    """Whether that operation computes the logit of every token. Before `+cols`, it computes only those."""
    return ops[index].name == "logits" and [op.name for op in ops[index + 1 : index + 2]] != ["cols"]


def split_at_pool(ops: Sequence[Op]) -> tuple[tuple[Op, ...], str | None, tuple[Op, ...]]:
    """Return the operations before the pool, the pool's name or None, and the operations after it."""
    for place, op in enumerate(ops):
        if op.name in POOLS:
            return tuple(ops[:place]), op.name, tuple(ops[place + 1 :])
    return tuple(ops), None, ()


def parse_tap(text: str) -> Tap:
    def refuse(reason: str) -> BadRequestError:
        return BadRequestError(f"tap {text!r}: {reason}")

    match = _TAP.fullmatch(text.strip())
    if match and match["name"] is not None and not _NAME.fullmatch(match["name"]):
        raise refuse("a name starts with a letter and holds only letters, digits and underscores")
    fields = match["fields"].split(":") if match and match["fields"] is not None else []
    if not match or not _POINT.fullmatch(point := match["point"]) or len(fields) > 2:
        raise refuse(f"write it as {TAP_FORM}, such as final:last or layer.8:image:mean")
    pool = fields[1] if len(fields) == 2 else None
    if pool not in (None, "mean", "max"):
        raise refuse(f"unknown pool {pool!r}; use mean or max, and +l2 at the end to normalise")
    selections = _parse_selections(fields[0], point, refuse) if fields else ()
    queries = () if match["queries"] is None else _parse_selections(match["queries"], point, refuse)

    ops, rest = [Op(pool)] if pool else [], match["ops"] or ""
    while found := _OP.match(rest):
        ops.append(_parse_op(found[1], found[2], refuse))
        rest = rest[found.end() :]
    if rest:
        raise refuse(f"cannot read {rest!r}; operations come last, each as +OP or +OP[...]")
    return Tap(point, selections, match["name"], tuple(ops), queries, has_pool_field=pool is not None)


_Refuse = Callable[[str], BadRequestError]


def _parse_selections(chain: str, point: str, refuse: _Refuse) -> tuple[Selection, ...]:
    selections: list[Selection] = []
    for word in chain.split("/"):
        if word in NAMED_SELECTIONS:
            selections.append(word)
        elif rows := Slice.parse(word):
            selections.append(rows)
        elif sample := _SAMPLE.fullmatch(word):
            selections.append(Sample(int(sample[1])))
        elif word in ("mean", "max"):
            raise refuse(f"name the tokens before the pool, such as {point}:all:{word}")
        else:
            raise refuse(f"unknown tokens {word!r}; use {', '.join(NAMED_SELECTIONS)}, A..B or sampleK")
    return tuple(selections)


def _parse_op(name: str, argument: str | None, refuse: _Refuse) -> Op:
    if argument is None and name in _PLAIN_OPS:
        return Op(name)
    if argument is None and (top := _TOP.fullmatch(name)):
        return Op("top", (int(top[1]),))
    if name == "head" and argument and _NAME.fullmatch(argument):
        return Op(name, (argument,))
    if name == "head":
        raise refuse("+head takes a name, not a file; write +head[NAME], and give --head NAME=PATH")
    if name != "cols":
        known = ", ".join(f"+{op}" for op in (*_PLAIN_OPS, "topK", "cols[...]"))
        raise refuse(f"unknown operation +{name}; use {known} or +head[NAME]")
    if span := Slice.parse((argument or "").strip()):
        return Op(name, span=span)
    try:
        columns = ast.literal_eval(f"[{argument}]")
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        columns = None
    if not columns or any(type(column) not in (int, str) for column in columns):
        raise refuse('write columns as +cols[..256], +cols[3,7] or, with the quotes, +cols[" Yes"," No"]')
    if any(isinstance(column, str) and _SURROGATE.search(column) for column in columns):
        raise refuse("a token is not valid Unicode; write its characters themselves, not surrogates")
    return Op(name, tuple(columns))
