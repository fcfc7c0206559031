"""The tap language, `[NAME=]POINT[:TOKENS[:POOL]][+l2]`, parsed without knowing the model."""

import re
from dataclasses import dataclass
from typing import Literal, cast

from vlmtap.errors import BadRequestError

DEFAULT_TAP = "final:last"
TOKEN_SELECTIONS = ("last", "last_step", "prompt", "image", "text", "generated", "answer")
IMAGE_SELECTIONS = ("cls", "patches")
NAMED_SELECTIONS = ("all", *TOKEN_SELECTIONS, *IMAGE_SELECTIONS)

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
_POINT = re.compile(r"[A-Za-z_][A-Za-z0-9_.*-]*")
_SLICE = re.compile(r"(-?[0-9]{1,9})?\.\.(-?[0-9]{1,9})?")
_SAMPLE = re.compile(r"sample([1-9][0-9]{0,8})")

Pool = Literal["mean", "max"]


@dataclass(frozen=True)
class Slice:
    """A Python slice of the rows so far, or of a model's blocks."""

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
    """`count` of the rows so far, in order."""

    count: int

    def __str__(self) -> str:
        return f"sample{self.count}"


Selection = str | Slice | Sample


@dataclass(frozen=True)
class Tap:
    """A tap as the user wrote it. No selections means the point's default."""

    point: str
    selections: tuple[Selection, ...] = ()
    pool: Pool | None = None
    l2: bool = False
    name: str | None = None

    @property
    def one_row(self) -> bool:
        return self.pool is not None or "last" in self.selections or "last_step" in self.selections

    @property
    def column_name(self) -> str:
        return self.name or re.sub(r"[^A-Za-z0-9]+", "_", self.unnamed.replace("-", "m")).strip("_")

    @property
    def unnamed(self) -> str:
        fields = (self.point, "/".join(map(str, self.selections)), self.pool)
        return ":".join(field for field in fields if field) + ("+l2" if self.l2 else "")

    def __str__(self) -> str:
        return f"{self.name}={self.unnamed}" if self.name else self.unnamed


def parse_tap(text: str) -> Tap:
    def refuse(reason: str) -> BadRequestError:
        return BadRequestError(f"tap {text!r}: {reason}")

    name, named, rest = text.strip().rpartition("=")
    if named and not _NAME.fullmatch(name):
        raise refuse("a name starts with a letter and holds only letters, digits and underscores")
    point, *fields = rest.removesuffix("+l2").split(":")
    if not _POINT.fullmatch(point) or len(fields) > 2:
        raise refuse("write it as [NAME=]POINT[:TOKENS[:POOL]], such as final:last or layer.8:image:mean")
    pool = fields[1] if len(fields) == 2 else None
    if pool not in (None, "mean", "max"):
        raise refuse(f"unknown pool {pool!r}; use mean or max, and +l2 at the end to normalise")

    selections: list[Selection] = []
    for word in fields[0].split("/") if fields else ():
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
    return Tap(point, tuple(selections), cast(Pool | None, pool), rest.endswith("+l2"), name or None)
