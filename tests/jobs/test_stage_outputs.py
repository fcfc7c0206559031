"""The columns that `transform` adds, through Parquet and back."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from vlmtap.errors import UsageError
from vlmtap.jobs.stage.outputs import OutputColumns
from vlmtap.types.record import Column, Failure, Record

COLUMNS = {
    "v": Column("v", "final:last", 2, "float32", one_row=True, per_token=True),
    "top": Column("top", "final:all+top2", 2, "bfloat16", one_row=False, per_token=True),
}
FAILURE = Failure("x", "decode", "truncated")


def record(rows):
    counts = torch.arange(rows, dtype=torch.int32)
    top = counts[:, None] + torch.tensor([10, 20], dtype=torch.int32)
    features = {"v": torch.tensor([rows, 0.5]) if rows else None, "top": top.bfloat16() * 2.0**100}
    patches = {"top": counts[:, None].expand(-1, 4)}
    return Record("r", COLUMNS, features, {"top": counts}, patches, [1, 2], [rows], "hi", {}, {"top": top})


@pytest.mark.parametrize(
    "results", [[FAILURE, record(2), record(0), FAILURE, record(3)], [record(1)], [record(0)], [FAILURE]]
)
def test_each_row_gets_its_own_values(tmp_path, results):
    outputs = OutputColumns(list(COLUMNS.values()), generates=True)
    table = outputs.appended(pa.table({"n": range(len(results))}), results)
    assert table.schema == outputs.appended(pa.table({"n": [0]}), [record(1)]).schema
    pq.write_table(table, tmp_path / "out.parquet")
    for row, result in zip(pq.read_table(tmp_path / "out.parquet").to_pylist(), results, strict=True):
        del row["n"]
        if result is FAILURE:
            assert row == dict.fromkeys(row) | {"error": "decode: truncated"}
            continue
        assert row == {
            **{name: x if x is None else x.tolist() for name, x in result.features.items()},
            **{f"_{x}_top": getattr(result, x)["top"].tolist() for x in ("positions", "patches", "indices")},
            **{x: getattr(result, x) for x in ("prompt_token_ids", "output_token_ids", "output_text")},
            "error": None,
        }


def test_a_tap_cannot_take_the_column_of_errors():
    with pytest.raises(UsageError, match="failed rows"):
        OutputColumns([Column("error", "final:last", 2, "float32", True, True)], generates=False)
