"""What an engine answers, and what a store holds: one record per request."""

import reprlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any

from vlmtap.errors import UsageError
from vlmtap.settings import DType

if TYPE_CHECKING:
    import torch

_FEATURES_SHOWN = 5


@dataclass(frozen=True)
class Column:
    """One tap, resolved against a model."""

    name: str
    tap: str
    """The tap with its defaults filled in, without its name."""
    width: int
    dtype: DType
    """float32 if `one_row`, else the model's."""
    one_row: bool
    """The shape is `[width]`, not `[rows, width]`."""
    per_token: bool
    """Positions count decoder tokens. Otherwise they count the point's rows over the request's images."""


@dataclass(repr=False)
class Record:
    id: str
    columns: Mapping[str, Column]
    features: "dict[str, torch.Tensor | None]"
    """`[width]` or `[rows, width]` by column name. None where a one-row tap selected nothing."""
    positions: "dict[str, torch.Tensor]"
    """int32 `[rows]` for each `[rows, width]` tap."""
    patches: "dict[str, torch.Tensor]"
    """int32 `[rows, 4]` for each `[rows, width]` tap: image, tile, patch row and patch column.

    All four are -1 for a text token. Row and column are -1 for a class token, and the tile too for
    a separator, such as a newline row.
    """
    prompt_token_ids: list[int]
    output_token_ids: list[int]
    output_text: str
    meta: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        lines = [
            f"  {name}: " + ("None" if rows is None else f"{self.columns[name].dtype} {list(rows.shape)}")
            for name, rows in islice(self.features.items(), _FEATURES_SHOWN)
        ]
        if more := len(self.features) - len(lines):
            lines.append(f"  and {more} more")
        output = f", output {reprlib.repr(self.output_text)}" if self.output_token_ids else ""
        return "\n".join(
            [f"Record {self.id!r:.80}: {len(self.prompt_token_ids)} prompt tokens{output}", *lines]
        )

    def token_ids(self, name: str) -> list[int]:
        """The token at each row of a `[rows, width]` decoder tap."""
        column = self.columns[name]
        if column.one_row or not column.per_token:
            raise UsageError(f"the rows of {name!r} are not tokens; this needs a tap such as final:all")
        tokens = self.prompt_token_ids + self.output_token_ids
        return [tokens[position] for position in self.positions[name].tolist()]


@dataclass(frozen=True)
class Failure:
    """A row that could not be stored."""

    id: str
    stage: str
    """`read`, `decode`, `request`, `capture` or `engine`."""
    cause: str


Run = Callable[[], Awaitable[Record]]
"""Runs a request that an engine has admitted."""
