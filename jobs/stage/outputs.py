"""The columns that the stage adds to a batch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from vlmtap.errors import UsageError
from vlmtap.store.format.schema import FRAME_TIMES, PLAIN_FIELDS
from vlmtap.types.record import Column, Failure, Record

ERROR = "error"


@dataclass(frozen=True)
class _Part:
    """One of a tap's tensors."""

    attribute: str
    """Of the record."""
    tap: str
    type: pa.DataType

    def array(self, records: Sequence[Record | None]) -> pa.Array:
        tensors = [None if one is None else getattr(one, self.attribute).get(self.tap) for one in records]
        present = np.array([tensor is not None for tensor in tensors])
        if not present.any():
            return pa.nulls(len(tensors), self.type)
        # float32 holds every 16-bit value, and neither Arrow nor NumPy has bfloat16.
        cells = [(x.float() if x.is_floating_point() else x).numpy() for x in tensors if x is not None]
        values = np.stack(cells) if pa.types.is_fixed_size_list(self.type) else np.concatenate(cells)
        array = pa.array(values.ravel())
        if values.ndim == 2:
            array = pa.FixedSizeListArray.from_arrays(array, values.shape[1])
        if pa.types.is_list(self.type):
            array = pa.ListArray.from_arrays(np.cumsum([0, *map(len, cells)], dtype=np.int32), array)
        if not present.all():
            array = array.take(pa.array(present.cumsum() - 1, mask=~present))
        return array.cast(self.type)


class OutputColumns:
    """They are named as in a store. A failed row has nulls in all but `error`."""

    def __init__(self, columns: Sequence[Column], generates: bool, has_video: bool = False) -> None:
        self._parts = {name: part for column in columns for name, part in _parts(column).items()}
        has_tokens = any(column.per_token and not column.one_row for column in columns)
        self._plain = ["prompt_token_ids"] * has_tokens + ["output_token_ids", "output_text"] * generates
        self._plain += [FRAME_TIMES.name] * has_video
        if ERROR in self._parts:
            raise UsageError(f"transform keeps the column {ERROR!r} for failed rows; name the tap otherwise")

    def check_free(self, names: Iterable[str]) -> None:
        for name in names:
            if name in (*self._parts, *self._plain, ERROR):
                raise UsageError(
                    f"the dataset has a column {name!r}, which transform adds; rename or drop it first"
                    + (", or name the tap otherwise, as in NAME=final:last" if name in self._parts else "")
                )

    def appended(self, batch: pa.Table, results: Sequence[Record | Failure]) -> pa.Table:
        records = [result if isinstance(result, Record) else None for result in results]
        arrays = {name: part.array(records) for name, part in self._parts.items()}
        for name in self._plain:
            arrays[name] = pa.array(
                [x and getattr(x, name) for x in records], PLAIN_FIELDS.get(name, FRAME_TIMES.type)
            )
        causes = [f"{x.stage}: {x.cause}" if isinstance(x, Failure) else None for x in results]
        for name, array in (arrays | {ERROR: pa.array(causes, pa.string())}).items():
            batch = batch.append_column(name, array)
        return batch


def _parts(column: Column) -> dict[str, _Part]:
    def per_row(kind: pa.DataType) -> pa.DataType:
        return kind if column.one_row else pa.list_(kind)

    kinds = {"features": per_row(pa.list_(pa.float32(), column.width))}
    if not column.one_row:
        kinds |= {"positions": per_row(pa.int32()), "patches": per_row(pa.list_(pa.int32(), 4))}
    if column.has_indices:
        kinds["indices"] = per_row(pa.list_(pa.int32(), column.width))
    return {
        column.name if part == "features" else f"_{part}_{column.name}": _Part(part, column.name, kind)
        for part, kind in kinds.items()
    }
