"""`+half`, `+int8`, `+bits` and `+mergeK`, from a rank's rows to the record, the reply and `transform`."""

import base64
import json
import warnings
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from scipy.cluster.hierarchy import fcluster, linkage

from tests.actors.worker.step_outputs import deliver
from vlmtap.actors.engine import storage_ops
from vlmtap.actors.engine.merging import MOST_MERGED_ROWS
from vlmtap.actors.engine.record_builder import RecordBuilder
from vlmtap.actors.engine.self_test import SelfTest
from vlmtap.actors.preprocess.layout import PromptLayout
from vlmtap.actors.worker.recorder import Recorder
from vlmtap.actors.worker.tracker import BatchSegment, ColumnShard
from vlmtap.errors import BadRequestError, NotFiniteError, TooLargeError
from vlmtap.jobs.stage.outputs import OutputColumns
from vlmtap.taps.compact import pack, unpack
from vlmtap.taps.parser import parse_tap
from vlmtap.types import wire
from vlmtap.types.catalog import Catalog, Point
from vlmtap.types.record import Failure
from vlmtap.types.request import Request
from vlmtap.verify.storage_ops import apply_storage_ops

WIDTH = 20
ROWS = torch.randn(50, WIDTH, generator=torch.Generator().manual_seed(0))
FORMS = ("half", "int8", "bits")


def builder_for(taps, tokens, dtype="float32"):
    catalog = Catalog("model", None, dtype, {"final": Point("final", WIDTH, True)}, {})
    layout = PromptLayout([0] * tokens, (), np.arange(0), np.arange(0))
    return RecordBuilder(0, Request("row", ""), catalog.bind(taps), layout)


def record_of(*taps, rows=ROWS):
    builder, sent = builder_for(taps, len(rows), str(rows.dtype).removeprefix("torch.")), []
    recorder = Recorder({"final": ColumnShard()}, sent.append)
    recorder.tracker.open(builder.capture_plan)
    with recorder.step():
        recorder.expect("tokens", [BatchSegment(0, 0, 0, len(rows))])
        recorder.record("final", rows)
    for step_output in sent:
        deliver(step_output, builder)
    return builder.record([], "")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("tap", "ending"),
    [(tap, f"+{form}") for tap in ("final:all", "final:all+l2", "final:all:mean+top5") for form in FORMS]
    + [("final:all+l2", "+merge3+int8"), ("final:3..", "+merge2"), ("final:..1", "+merge9+half")],
)
def test_the_ending_applies_to_what_the_tap_gives_without_it(tap, ending, dtype):
    record = record_of(f"plain={tap}", f"x={tap}{ending}", rows=ROWS.to(dtype))
    kept = record.positions.get("plain", torch.empty(0)).tolist()
    expected, kept = apply_storage_ops(parse_tap(tap + ending), record.features["plain"], kept)
    torch.testing.assert_close(record.features["x"], expected, rtol=2e-5 * ("merge" in ending), atol=1e-7)
    assert record.features["x"].dtype == getattr(torch, record.columns["x"].dtype)
    assert record.positions.get("x", torch.empty(0)).tolist() == kept
    assert len(record.patches.get("x", ())) == len(kept)
    torch.testing.assert_close(record.indices.get("x"), record.indices.get("plain"))


@pytest.mark.parametrize("size", [0, 1e-44, 1e-40, 1e-37, 1e-3, 1, 1e4, 5e37])
def test_int8_is_within_half_a_step_and_packs_again_without_loss(size):
    values = ROWS.numpy() * np.float32(size)
    rounded = unpack(pack(values, "int8"), "int8", WIDTH)
    assert (np.abs(rounded - values) <= np.abs(values).max(1, keepdims=True) / 254 + 1e-40).all()
    assert np.array_equal(unpack(pack(rounded, "int8"), "int8", WIDTH), rounded)


def test_an_overflow_of_float16_fails_the_request():
    rows = torch.full((2, WIDTH), 65504.0)
    assert record_of("x=final:all+half", rows=rows).features["x"].isfinite().all()
    with pytest.raises(BadRequestError, match="131008 is beyond 65504"):
        record_of("final:all+sum+half", rows=rows)


@pytest.mark.parametrize("ending", [*FORMS, "merge2"])
def test_rounding_does_not_hide_a_value_that_is_not_finite(ending):
    with pytest.raises(NotFiniteError):
        record_of(f"final:all+{ending}", rows=ROWS.index_fill(0, torch.tensor(3), torch.nan))


@pytest.mark.parametrize("copies", [0, 40])
@pytest.mark.parametrize("factor", [2, 3, 60])
def test_merging_is_wards_method_on_the_matrix_of_cosine_distances(factor, copies):
    rows = torch.nn.functional.normalize(ROWS.index_copy(0, torch.arange(copies), ROWS[[-1] * copies]), dim=1)
    with warnings.catch_warnings(action="ignore"):  # SciPy notices that the rows look like distances.
        tree = linkage(1 - (rows @ rows.T).numpy(), "ward")
    labels = torch.from_numpy(fcluster(tree, max(len(rows) // factor, 1), "maxclust"))
    record = record_of(f"x=final:all+merge{factor}", rows=rows)
    order = labels[record.positions["x"].long()]
    assert sorted(order.tolist()) == labels.unique().tolist()
    means = torch.stack([rows[labels == label].mean(0) for label in order])
    torch.testing.assert_close(record.features["x"], torch.nn.functional.normalize(means, dim=1))


def test_a_merged_row_has_the_patch_of_its_position():
    record = record_of("x=final:all")
    record.patches["x"] = patches = torch.arange(4 * len(ROWS)).view(-1, 4)
    catalog = Catalog("model", None, "float32", {"final": Point("final", WIDTH, True)}, {})
    storage_ops.apply_storage_ops(record, *catalog.bind(["x=final:all+merge3"]))
    assert torch.equal(record.patches["x"], patches[record.positions["x"]])


def test_too_many_rows_to_merge_are_refused_before_the_model_runs():
    assert builder_for(["x=final:all+merge3"], 100).most_rows() == {"x": 33}
    with pytest.raises(TooLargeError, match="at most 8192 rows"):
        builder_for(["final:all+merge3"], MOST_MERGED_ROWS + 1)


def test_the_self_test_compares_values_before_they_are_merged_or_rounded():
    catalog = Catalog("model", None, "float32", {"final": Point("final", WIDTH, True)}, {})
    info = SimpleNamespace(
        catalog=catalog, checked_taps=("final:700+bits", "final:all+cols[..4]+merge2+int8")
    )
    self_test = SelfTest(SimpleNamespace(info=info, plan=SimpleNamespace(quantised=False)), [1])
    assert self_test.request([1]).taps == ("t0=final:sample512", "t1=final:-3..+cols[..4]")


@pytest.fixture(scope="module")
def record():
    shapes = {"rows": "all", "one": "last", "empty": "generated", "none": "generated:mean"}
    return record_of(*(f"{name}_{form}=final:{tap}+{form}" for name, tap in shapes.items() for form in FORMS))


def test_a_reply_holds_the_compact_form_and_the_client_gets_the_same_floats(record):
    arrived = wire.record_from_safetensors(wire.record_to_safetensors(record))
    torch.testing.assert_close(arrived.features, record.features, rtol=0, atol=0)

    reply = json.loads(wire.record_to_json(record))

    def array(name):
        sent = reply["features"][name]
        return np.frombuffer(base64.b64decode(sent["data"]), sent["dtype"]).reshape(sent["shape"])

    assert [array(f"rows_{form}").nbytes // len(ROWS) for form in FORMS] == [40, 20, 3]
    scaled = array("rows_int8") * np.array(reply["scales"]["rows_int8"])[:, None]
    assert np.array_equal(scaled, record.features["rows_int8"])
    assert np.array_equal(array("one_int8") * reply["scales"]["one_int8"], record.features["one_int8"])
    assert np.array_equal(np.unpackbits(array("rows_bits"), axis=1)[:, :WIDTH], ROWS > 0)
    assert reply["features"]["none_bits"] is None


def test_transform_gives_columns_in_the_compact_form(record, tmp_path):
    outputs = OutputColumns(list(record.columns.values()), generates=False)
    table = outputs.appended(pa.table({"n": [0, 1]}), [Failure("x", "decode", "truncated"), record])
    pq.write_table(table, tmp_path / "out.parquet")
    failed, row = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert {name for name, value in failed.items() if value is not None} == {"n", "error"}
    numbers = [table.schema.field(f"one_{form}").type.value_type for form in FORMS]
    assert numbers == [pa.float16(), pa.int8(), pa.uint8()]
    for name, rows in (("rows", ROWS), ("one", ROWS[-1])):
        assert np.array_equal(row[f"{name}_half"], rows.half())
        assert np.array_equal(row[f"{name}_bits"], np.packbits(rows.numpy() > 0, axis=-1))
        scaled = np.array(row[f"{name}_int8"]) * np.array(row[f"_scales_{name}_int8"])[..., None]
        assert np.array_equal(scaled, record.features[f"{name}_int8"])
    assert (row["empty_int8"], row["_scales_empty_int8"], row["none_int8"]) == ([], [], None)
