"""The result of a request, as an engine returns it and a store holds it."""

import reprlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

from vlmtap.errors import UsageError
from vlmtap.io.credentials import redact
from vlmtap.taps.parser import parse_tap
from vlmtap.types.settings import DType

if TYPE_CHECKING:
    import torch

_FEATURES_SHOWN = 5


@dataclass(frozen=True)
class Column:
    """Describes one tap's values in a record or a store."""

    name: str
    tap: str
    """The tap with its defaults filled in, without its name."""
    width: int
    dtype: DType
    """The model's dtype for rows that are stored as captured or only normalised, and otherwise float32.

    It is float16 after `+half`.
    """
    one_row: bool
    """The shape is `[width]`, not `[rows, width]`."""
    per_token: bool
    """Positions count decoder tokens. Otherwise they count the point's rows over the request's images."""

    @cached_property
    def has_indices(self) -> bool:
        return parse_tap(self.tap).has_indices

    @cached_property
    def compact(self) -> str | None:
        """`half`, `int8` or `bits`, if its values are stored and sent in that form. A record holds floats."""
        return parse_tap(self.tap).compact


@dataclass(frozen=True)
class InputHashes:
    """Hashes of a request's images, which a job stores so that it can check them when it resumes."""

    content: str
    """The hash of the files as they were fetched."""
    pixels: str
    """The hash of the pixels that the model's processor made of them."""


@dataclass(frozen=True)
class PreparedInput:
    """The token ids and image hashes of a preprocessed request."""

    token_ids: list[int]
    hashes: InputHashes | None


@dataclass(repr=False)
class Record:
    """The result of one request: the features of each tap, and the tokens that they came from."""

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
    indices: "dict[str, torch.Tensor]" = field(default_factory=dict)
    """For each top-k tap that has a value, the column of each of its values, as int32."""
    frame_times: list[float] = field(default_factory=list)
    """For a video, the time in seconds of each tile: a frame, or the middle of frames that are paired."""
    hashes: InputHashes | None = field(default=None, compare=False)
    """Set only while the record travels from an engine to a job's store."""

    @property
    def times(self) -> "dict[str, torch.Tensor]":
        """For a video, float32 `[rows]` for each `[rows, width]` tap: seconds, or NaN outside the frames."""
        import torch

        by_tile = torch.tensor([*self.frame_times, torch.nan])
        patches = self.patches if self.frame_times else {}
        return {name: by_tile[rows[:, 1].long()] for name, rows in patches.items()}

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

    def attention(self, name: str) -> "torch.Tensor":
        """The weights of an `attention[QUERIES,each]` tap as `[heads, queries, keys]`.

        The tap's rows hold all keys of the first query, then all keys of the second, and so on.
        """
        rows = self.features[name]
        if rows is None or not parse_tap(self.columns[name].tap).each_query:
            raise UsageError(
                f"{name!r} has no weights for each query; this needs a tap such as "
                "layer.8.attention[text,each]:image"
            )
        keys = len(self.positions[name].unique())
        return rows.reshape(len(rows) // max(keys, 1), keys, rows.shape[1]).permute(2, 0, 1)

    def grid(self, name: str) -> "torch.Tensor":
        """A `[rows, width]` tap's patch rows as float32 `[width, patch rows, patch columns]`.

        With several tiles or images, the tiles come first, image by image. A patch with no row is NaN.
        """
        import torch

        rows, patches = self.features[name], self.patches.get(name)
        if rows is None or patches is None or not (placed := patches[:, 2] >= 0).any():
            raise UsageError(f"{name!r} has no rows of patches; this needs a tap such as layer.8:image")
        if parse_tap(self.columns[name].tap).each_query:
            raise UsageError(f"{name!r} has a map for each query; use record.attention, or drop each")
        patches = patches[placed].long()
        tiles, tile = patches[:, :2].unique(dim=0, return_inverse=True)
        height, width = (patches[:, 2:].amax(0) + 1).tolist()
        grid = torch.full((len(tiles), rows.shape[1], height, width), torch.nan)
        grid[tile, :, patches[:, 2], patches[:, 3]] = rows[placed].float()
        return grid.squeeze(0)


@dataclass(frozen=True)
class Failure:
    """A row that could not be stored."""

    id: str
    stage: str
    """`read`, `decode`, `request`, `capture` or `engine`."""
    cause: str

    def __post_init__(self) -> None:
        # Causes quote URLs, and stores get published.
        object.__setattr__(self, "cause", redact(self.cause))


RunRequest = Callable[[], Awaitable[Record]]
"""Runs a request that an engine has admitted."""
