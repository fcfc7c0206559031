"""The columns that the stage adds to a batch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from vlmtap.errors import UsageError
from vlmtap.store.format.schema import FRAME_TIMES, PLAIN_FIELDS, tap_fields
from vlmtap.store.write.encoding import tap_array
from vlmtap.taps.compact import pack
from vlmtap.types.record import Column, Failure, Record

ERROR = "error"


@dataclass(frozen=True)
class _TapColumn:
    """The column of one of a tap's tensors: its features, scales, positions, patches or indices."""

    attribute: str
    """The attribute of a `Record` that holds the tensor, or `scales`, which come from its features."""
    column: Column
    type: pa.DataType

    def array(self, records: Sequence[Record | None]) -> pa.Array:
        cells = [None if record is None else self._cell(record) for record in records]
        if self.type == pa.float32():
            return pa.array([None if cell is None else cell.item() for cell in cells], self.type)
        return tap_array(self.type, cells)

    def _cell(self, record: Record) -> np.ndarray | None:
        tensors = record.features if self.attribute == "scales" else getattr(record, self.attribute)
        if (tensor := tensors.get(self.column.name)) is None:
            return None
        if not tensor.is_floating_point():
            return tensor.numpy()
        # float32 holds every 16-bit value, and neither Arrow nor NumPy has bfloat16.
        values = tensor.float().numpy()
        if self.column.compact is None:
            return values
        packed = pack(values, self.column.compact)
        return packed.scales if self.attribute == "scales" else packed.codes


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
    """The same columns as in a store, except that the values are lists of numbers instead of bytes."""
    features, *others = tap_fields(column)
    number = {None: pa.float32(), "half": pa.float16(), "int8": pa.int8(), "bits": pa.uint8()}[column.compact]
    row = pa.list_(number, -(-column.width // 8) if column.compact == "bits" else column.width)
    columns = {features.name: _TapColumn("features", column, row if column.one_row else pa.list_(row))}
    if column.compact == "int8":
        scales = pa.float32() if column.one_row else pa.list_(pa.float32())
        columns[f"_scales_{column.name}"] = _TapColumn("scales", column, scales)
    for field in others:
        attribute = field.name.split("_")[1]  # The name is _ATTRIBUTE_TAP.
        columns[field.name] = _TapColumn(attribute, column, field.type)
    return columns
