"""The columns that the stage adds to a batch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from vlmtap.errors import UsageError
from vlmtap.store.format.schema import FRAME_TIMES, PLAIN_FIELDS, tap_fields
from vlmtap.store.write.encoding import tap_array
from vlmtap.types.record import Column, Failure, Record

ERROR = "error"


@dataclass(frozen=True)
class _TapColumn:
    """The column of one of a tap's tensors: its features, positions, patches or indices."""

    attribute: str
    """The attribute of a `Record` that holds the tensor."""
    tap: str
    type: pa.DataType

    def array(self, records: Sequence[Record | None]) -> pa.Array:
        tensors = [None if one is None else getattr(one, self.attribute).get(self.tap) for one in records]
        # float32 holds every 16-bit value, and neither Arrow nor NumPy has bfloat16.
        cells = [None if x is None else (x.float() if x.is_floating_point() else x).numpy() for x in tensors]
        return tap_array(self.type, cells)


class OutputColumns:
    """Appends records to a batch, in columns named as in a store. A failed row has only `error`."""

    def __init__(self, columns: Sequence[Column], generates: bool, has_video: bool = False) -> None:
        self._tap_columns = {name: part for column in columns for name, part in _tap_columns(column).items()}
        has_tokens = any(column.per_token and not column.one_row for column in columns)
        self._plain = ["prompt_token_ids"] * has_tokens + ["output_token_ids", "output_text"] * generates
        self._plain += [FRAME_TIMES.name] * has_video
        if ERROR in self._tap_columns:
            raise UsageError(f"transform keeps the column {ERROR!r} for failed rows; name the tap otherwise")

    def check_free(self, names: Iterable[str]) -> None:
        for name in names:
            if name in (*self._tap_columns, *self._plain, ERROR):
                raise UsageError(
                    f"the dataset has a column {name!r}, which transform adds; rename or drop it first"
                    + (
                        ", or name the tap otherwise, as in NAME=final:last"
                        if name in self._tap_columns
                        else ""
                    )
                )

    def appended(self, batch: pa.Table, results: Sequence[Record | Failure]) -> pa.Table:
        records = [result if isinstance(result, Record) else None for result in results]
        arrays = {name: part.array(records) for name, part in self._tap_columns.items()}
        for name in self._plain:
            arrays[name] = pa.array(
                [x and getattr(x, name) for x in records], PLAIN_FIELDS.get(name, FRAME_TIMES.type)
            )
        causes = [f"{x.stage}: {x.cause}" if isinstance(x, Failure) else None for x in results]
        for name, array in (arrays | {ERROR: pa.array(causes, pa.string())}).items():
            batch = batch.append_column(name, array)
        return batch


def _tap_columns(column: Column) -> dict[str, _TapColumn]:
    """The same columns as in a store, except that features are always lists of float32, and never bytes."""
    features, *others = tap_fields(column)
    vector = pa.list_(pa.float32(), column.width)
    kind = vector if column.one_row else pa.list_(vector)
    columns = {features.name: _TapColumn("features", column.name, kind)}
    for field in others:
        attribute = field.name.split("_")[1]  # The name is _ATTRIBUTE_TAP.
        columns[field.name] = _TapColumn(attribute, column.name, field.type)
    return columns
