"""Templates with column names in braces, such as `{question}`. Nothing in them is evaluated."""

import json
import math
import re
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

_PADDING = re.compile(r"0(\d\d?)d?")


@dataclass(frozen=True)
class _Field:
    column: str
    width: int
    """The length to which the value is padded with leading zeros."""

    def text(self, values: Mapping[str, Any]) -> str:
        value = values.get(self.column)
        # Pandas writes 7 as 7.0 in a column that has a gap.
        if self.width and isinstance(value, float) and value.is_integer():
            value = int(value)
        text = _as_text(value)
        return text and text.zfill(self.width)


@dataclass(frozen=True)
class Template:
    """A parsed template. Each line is a sequence of literal texts and fields."""

    lines: tuple[tuple[str | _Field, ...], ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        template = cls(tuple(map(_parse_line, text.split("\n"))))
        if not template.columns:
            raise ValueError("it names no column; put one in braces, as in {question}")
        return template

    @property
    def columns(self) -> list[str]:
        fields = (piece for line in self.lines for piece in line if isinstance(piece, _Field))
        return list(dict.fromkeys(field.column for field in fields))

    def renamed(self, column_for: Callable[[str], str]) -> Self:
        def rename(piece: str | _Field) -> str | _Field:
            return piece if isinstance(piece, str) else replace(piece, column=column_for(piece.column))

        return replace(self, lines=tuple(tuple(map(rename, line)) for line in self.lines))

    def empty_columns(self, values: Mapping[str, Any]) -> list[str]:
        return [name for name in self.columns if not _as_text(values.get(name))]

    def fill(self, values: Mapping[str, Any]) -> str:
        """Fill in a row's values.

        A line whose fields are all empty, such as a missing choice, is left out.
        """
        kept = []
        for line in self.lines:
            texts = {piece: piece.text(values) for piece in line if isinstance(piece, _Field)}
            if not texts or any(texts.values()):
                kept.append("".join(piece if isinstance(piece, str) else texts[piece] for piece in line))
        return "\n".join(kept)


def _parse_line(line: str) -> tuple[str | _Field, ...]:
    try:
        parsed = list(string.Formatter().parse(line))
    except ValueError:
        raise ValueError("a brace is unmatched; write {{ and }} for the braces themselves") from None
    pieces: list[str | _Field] = []
    for literal, column, spec, conversion in parsed:
        pieces.append(literal)
        if column is not None:
            padding = _PADDING.fullmatch(spec or "")
            if not column or conversion or (spec and not padding):
                raise ValueError(
                    "a field is {column}, or {column:012} to pad with zeros; "
                    "write {{ and }} for the braces themselves"
                )
            pieces.append(_Field(column, int(padding[1]) if padding else 0))
    return tuple(pieces)


def _as_text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list):
        return "\n".join(map(_as_text, value))
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict) else str(value)
