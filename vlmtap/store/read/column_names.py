"""Resolves the names that a user gives, such as a column's or a tap's, to a store's columns."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from vlmtap.errors import UsageError
from vlmtap.types.record import Column

_BLOCK = re.compile(r"\.(-?\d+)\b")


def block_of(column: Column) -> int | None:
    """Return the block number of a column's point, such as 8 for `layer.8.mlp`, or None."""
    found = _BLOCK.search(re.split(r"[:+\[]", column.tap)[0])
    return int(found[1]) if found else None


def by_block(columns: Iterable[Column]) -> list[Column]:
    """Sort columns by block number, with negative numbers last."""
    return sorted(columns, key=lambda column: ((block := block_of(column) or 0) < 0, block))


@dataclass(frozen=True)
class ColumnResolver:
    url: str
    columns: Mapping[str, Column]

    def one(self, name: str | None, one_row: bool | None = None) -> Column:
        """Return the named column, or the only one if `name` is None.

        `one_row` requires a shape: True for `[width]`, and False for `[rows, width]`.
        """
        shape = {None: "", True: "[width] ", False: "[rows, width] "}[one_row]
        fitting = [column.name for column in self.columns.values() if one_row in (None, column.one_row)]
        if not fitting:
            example = "final:last or layer.8:image:mean" if one_row else "layer.8:all"
            raise UsageError(f"{self.url} has no {shape}column; extract a tap such as {example}")
        if name is None and len(fitting) == 1:
            name = fitting[0]
        if name not in fitting:
            problem = f"several {shape}columns" if name is None else f"no {shape}column {name!r}"
            raise UsageError(f"{self.url} has {problem}; name one of {', '.join(fitting)}")
        return self.columns[name]

    def several(self, names: str | Iterable[str], one_row: bool | None = None) -> list[Column]:
        """Return the columns for these names.

        A name is a column's, or stands for a range of blocks: either `h` for `h=layer.*`, or the tap's text.
        """
        return [
            self.one(found, one_row)
            for name in ([names] if isinstance(names, str) else names)
            for found in [column.name for column in self._range(name)] or [name]
        ]

    def _range(self, name: str) -> Sequence[Column]:
        if name in self.columns:
            return []
        return by_block(
            column
            for column in self.columns.values()
            if block_of(column) is not None
            and (column.name == f"{name}_{block_of(column)}" or _BLOCK.sub(".*", column.tap, 1) == name)
        )
