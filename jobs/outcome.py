"""What a feeder tells the driver of one batch, as a row of Ray Data's output."""

from dataclasses import astuple, dataclass

import pyarrow as pa

from vlmtap import errors
from vlmtap.errors import VlmtapError
from vlmtap.types.record import Failure

_SCHEMA = pa.schema(
    dict.fromkeys(("stored", "failed"), pa.int64())
    | dict.fromkeys(("crash", "victim"), pa.string())
    | dict.fromkeys(("example", "error"), pa.list_(pa.string()))
)


@dataclass(frozen=True)
class BatchOutcome:
    """What became of one batch of rows."""

    stored: int = 0
    failed: int = 0
    example: Failure | None = None
    suspects: pa.Table | None = None
    """Rows that were in an engine or a feeder each time it died. They are not counted yet."""
    crash: str | None = None
    victim: str = "the engine"
    error: VlmtapError | None = None
    """Why the job must stop."""

    def as_row(self, row_schema: pa.Schema) -> pa.Table:
        public = (kind.__name__ for kind in type(self.error).__mro__ if hasattr(errors, kind.__name__))
        error = self.error and (next(public), str(self.error))
        fields = vars(self) | {"example": self.example and astuple(self.example), "error": error}
        suspects = (self.suspects or row_schema.empty_table()).to_struct_array().combine_chunks()
        listed = pa.LargeListArray.from_arrays([0, len(suspects)], suspects)
        return pa.Table.from_pylist([fields], _SCHEMA).append_column("suspects", listed)

    @classmethod
    def from_row(cls, row: pa.Table) -> "BatchOutcome":
        (fields,) = row.drop_columns("suspects").to_pylist()
        example, error, suspects = fields.pop("example"), fields.pop("error"), row["suspects"][0].values
        return cls(
            **fields,
            example=example and Failure(*example),
            suspects=pa.Table.from_struct_array(suspects) if len(suspects) else None,
            error=error and getattr(errors, error[0])(error[1]),
        )
