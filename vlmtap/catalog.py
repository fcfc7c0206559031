"""The points that one model offers, and how taps resolve against them."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from vlmtap.errors import BadRequestError
from vlmtap.record import Column
from vlmtap.settings import DType
from vlmtap.taps import IMAGE_SELECTIONS, TOKEN_SELECTIONS, Slice, Tap, parse_tap

RESERVED_COLUMNS = ("id", "prompt_token_ids", "output_token_ids", "output_text", "meta")

_BLOCKS = re.compile(
    r"(?P<stack>layer|vision|.+?\.(?:layers?|blocks))\.(?P<index>[-0-9.*]+?)(?P<part>\.[A-Za-z_].*)?"
)


@dataclass(frozen=True)
class Point:
    """A place in the model whose output can be captured."""

    name: str
    width: int
    per_token: bool
    """One row per decoder token, as opposed to rows per image."""
    listed: bool = True
    """False for a point that is reached only through its module path."""


@dataclass(frozen=True)
class BoundTap:
    """A tap on one point of one model, with its defaults filled in."""

    tap: Tap
    point: Point
    column: Column


@dataclass(frozen=True)
class Catalog:
    model: str
    revision: str | None
    dtype: DType
    points: dict[str, Point]
    block_counts: dict[str, int]
    """Blocks in `layer`, in `vision`, and in each module path that spells one of the two."""
    aliases: dict[str, str] = field(default_factory=dict)
    """Point names by module path."""
    refusals: dict[str, str] = field(default_factory=dict)
    """Why a point or module path cannot be tapped, by a regular expression for its name."""

    def bind(self, taps: Iterable[str]) -> tuple[BoundTap, ...]:
        """One bound tap per column, with ranges of blocks expanded."""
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

    def _expand(self, tap: Tap) -> list[Tap]:
        match = _BLOCKS.fullmatch(tap.point)
        if not match or match["stack"] not in self.block_counts:
            return [tap]
        span = Slice(None, None) if match["index"] == "*" else Slice.parse(match["index"])
        if span is None:
            return [tap]
        count = self.block_counts[match["stack"]]
        blocks = range(count)[span.start : span.stop]
        if not blocks:
            raise BadRequestError(f"tap '{tap}' selects none of the model's {count} blocks")
        part = match["part"] or ""
        return [
            replace(tap, point=f"{match['stack']}.{block}{part}", name=tap.name and f"{tap.name}_{block}")
            for block in blocks
        ]

    def _bind(self, tap: Tap) -> BoundTap:
        point = self._find(tap)
        tap = replace(tap, selections=tap.selections or ("last" if point.per_token else "all",))
        foreign: tuple[str, ...] = IMAGE_SELECTIONS
        own: tuple[str, ...] = TOKEN_SELECTIONS
        if not point.per_token:
            foreign, own = own, foreign
        for selection in tap.selections:
            if selection in foreign:
                raise BadRequestError(
                    f"tap '{tap}': {selection} does not apply to {tap.point}; "
                    f"use all, {', '.join(own)}, A..B or sampleK"
                )
        dtype: DType = "float32" if tap.one_row else self.dtype
        column = Column(tap.column_name, tap.unnamed, point.width, dtype, tap.one_row, point.per_token)
        return BoundTap(tap, point, column)

    def _find(self, tap: Tap) -> Point:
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
        listed = [point.name for point in self.points.values() if point.listed]
        close = difflib.get_close_matches(name, [*listed, *self.aliases], n=1)
        hint = f"did you mean {close[0]}? " if close else ""
        raise BadRequestError(
            f"tap '{tap}': {self.model} has no such point or module whose rows can be attributed to a "
            f"request; {hint}`vlmtap taps` lists its points"
        )
