"""`vlmtap.statistics`: the count, mean, variance and covariance of a tap's rows, in one pass."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar, overload

import numpy as np
import torch

from vlmtap.errors import UsageError
from vlmtap.store import Store
from vlmtap.store.read.shuffle.dataset import feature_tensor
from vlmtap.store.read.store import scan_column
from vlmtap.streaming.dataset import Stream, gather_from_ranks, scan_records, stream_column
from vlmtap.types.record import Column

_BLOCK_BYTES = 16 << 20
"""Rows are gathered into blocks of this size, since each update of a covariance passes over all of it."""

_Count = TypeVar("_Count")
_Values = TypeVar("_Values")


@dataclass(frozen=True)
class Statistics(Generic[_Count, _Values]):
    """The result of `vlmtap.statistics`. With `by`, each field is a dict with an entry for each label."""

    count: _Count
    """The number of rows. For a `[rows, width]` tap, each token is one."""
    mean: _Values
    """float64 `[width]`."""
    variance: _Values
    """float64 `[width]`, with the divisor `count - 1`, as in `torch.var`. It is NaN for a single row."""
    covariance: _Values | None
    """float64 `[width, width]`, with the same divisor, if it was asked for."""


@overload
def statistics(
    source: Store | Stream, column: str | None = None, *, by: None = None, covariance: bool = False
) -> Statistics[int, torch.Tensor]: ...
@overload
def statistics(
    source: Store | Stream, column: str | None = None, *, by: str, covariance: bool = False
) -> Statistics[dict[Any, int], dict[Any, torch.Tensor]]: ...
def statistics(
    source: Store | Stream, column: str | None = None, *, by: str | None = None, covariance: bool = False
) -> Statistics[Any, Any]:
    """Return the count, mean and variance of a tap's rows. They are accumulated in float64, and not kept.

    ```python
    stats = vlmtap.statistics(store, "h", by="label")
    direction = stats.mean["cat"] - stats.mean["dog"]
    ```

    Args:
        source: A store from `vlmtap.open`, or a stream from `vlmtap.stream`, whose corpus is run once. Under
            torch.distributed, the ranks divide a stream's rows, so each of them must make this call.
        column: The tap's column. It can be left out if there is only one.
        by: One of the corpus's own columns, such as `"label"`. Each of its values gets its own statistics,
            and rows that have no value are under None.
        covariance: Also compute the covariance matrix.
    """
    if not isinstance(source, Store | Stream):
        kind = type(source).__name__
        raise UsageError(f"give a store from vlmtap.open or a stream from vlmtap.stream, not {kind}")
    if by is not None and by not in source.meta_columns:
        raise UsageError(
            f"the corpus has no column {by!r}; it has {', '.join(source.meta_columns) or 'none'}"
        )
    if isinstance(source, Store):
        groups = _accumulate(_store_rows(source, column, by), covariance)
    else:
        groups, *others = gather_from_ranks(source, _accumulate(_stream_rows(source, column, by), covariance))
        for label, moments in (item for other in others for item in other.items()):
            groups[label] = groups[label].merged(moments) if label in groups else moments
    if not groups:
        raise UsageError("the tap has no rows to take statistics of")
    results = {label: moments.statistics() for label, moments in groups.items()}
    if by is None:
        return results[None]
    return Statistics(
        {label: one.count for label, one in results.items()},
        {label: one.mean for label, one in results.items()},
        {label: one.variance for label, one in results.items()},
        {label: one.covariance for label, one in results.items()} if covariance else None,
    )


@dataclass(frozen=True)
class _Moments:
    """The sums are taken about the mean, since those of raw squares lose the variance of a large value."""

    count: int
    mean: torch.Tensor
    squares: torch.Tensor
    """The sum of the squared deviations, `[width]`, or of their outer products, `[width, width]`."""

    @classmethod
    def of(cls, rows: torch.Tensor, covariance: bool) -> Self:
        rows = rows.to(torch.float64, copy=True)
        mean = rows.mean(0)
        rows -= mean
        return cls(len(rows), mean, rows.T @ rows if covariance else rows.square_().sum(0))

    def merged(self, other: "_Moments") -> "_Moments":
        """Return the moments of both sets of rows, by Chan's formula. This reuses the memory of `squares`."""
        count, shift = self.count + other.count, other.mean - self.mean
        weight, squares = self.count * other.count / count, self.squares.add_(other.squares)
        if squares.ndim == 2:
            squares.addr_(shift, shift, alpha=weight)
        else:
            squares.addcmul_(shift, shift, value=weight)
        return _Moments(count, self.mean + shift * (other.count / count), squares)

    def statistics(self) -> Statistics[int, torch.Tensor]:
        spread = self.squares.div_(self.count - 1)
        if spread.ndim == 2:
            return Statistics(self.count, self.mean, spread.diagonal().clone(), spread)
        return Statistics(self.count, self.mean, spread, None)


def _accumulate(pieces: Iterator[tuple[Any, torch.Tensor]], covariance: bool) -> dict[Any, _Moments]:
    groups: dict[Any, _Moments] = {}
    for block in _blocks(pieces):
        for label, held in block.items():
            moments = _Moments.of(torch.cat(held), covariance)
            groups[label] = groups[label].merged(moments) if label in groups else moments
    return groups


def _blocks(pieces: Iterator[tuple[Any, torch.Tensor]]) -> Iterator[dict[Any, list[torch.Tensor]]]:
    block: dict[Any, list[torch.Tensor]] = {}
    size = 0
    for label, rows in pieces:
        if len(rows):
            block.setdefault(_as_key(label), []).append(rows)
            size += rows.nbytes
        if size >= _BLOCK_BYTES:
            yield block
            block, size = {}, 0
    yield block


def _as_key(label: object) -> Hashable:
    if not isinstance(label, Hashable):
        raise UsageError(f"by needs a column of single values, not of {type(label).__name__}s")
    return None if label != label else label  # NaN marks a missing number, and equals no key.


def _store_rows(store: Store, name: str | None, by: str | None) -> Iterator[tuple[Any, torch.Tensor]]:
    scan = scan_column(store, name)
    _require_dense(scan.column)
    labels = {}
    if by is not None:
        table = store.table([])
        labels = dict(zip(table["id"].to_pylist(), table[by].to_pylist(), strict=True))
    for rows in scan:
        ids, features = rows["ids"], feature_tensor(rows, scan.column)
        starts = [0] if by is None else [0, *(np.flatnonzero(ids[1:] != ids[:-1]) + 1).tolist()]
        for start, own in zip(starts, features.tensor_split(starts[1:]), strict=True):
            if len(own):
                yield labels.get(ids[start]), own


def _stream_rows(stream: Stream, name: str | None, by: str | None) -> Iterator[tuple[Any, torch.Tensor]]:
    column = stream_column(stream, name)
    _require_dense(column)
    for record in scan_records(stream):
        if (features := record.features[column.name]) is not None:
            yield None if by is None else record.meta[by], features.reshape(-1, column.width)


def _require_dense(column: Column) -> None:
    if column.has_indices:
        raise UsageError(
            f"{column.tap} keeps other columns in each row, so they have no mean; use the tap without +topK"
        )
