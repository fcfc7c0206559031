"""Stores that earlier releases wrote. Never write them again.

`format_1/store` is as e80630a wrote it, from the first three of `rows.jsonl`.
`release_2059e89` is as that commit's writer stored `released_record` of each of `IDS`.
`format_2` is as 6193223 stored `compact_record` of each of `COMPACT_ROWS`.
"""

import hashlib
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

import vlmtap
from tests.store.records import assert_same
from vlmtap.types.record import Column, Record

FORMAT_1 = Path(__file__).with_name("format_1")
FORMAT_2 = Path(__file__).with_name("format_2")
RELEASE = Path(__file__).with_name("release_2059e89")
IDS = ["a.mp4", "b.mp4", "no rows", "é/c.mp4", "é/d.mp4"]
COLUMNS = (
    Column("pooled", "final:image:mean", 4, "float32", one_row=True, per_token=True),
    Column("tokens", "layer.1:image", 4, "bfloat16", one_row=False, per_token=True),
    Column("top", "final:image+logits+top4", 4, "float32", one_row=False, per_token=True),
    Column("added", "layer.2:image", 4, "float16", one_row=False, per_token=True),
)

# Every form holds these exactly: each row is whole codes, up to 127, times a power of two.
VALUES = torch.tensor(
    [
        [127, -1, 2, 3, -4, -5, -6, 7, 8],
        [-0.5, 63.5, 1, -1.5, 2, 2.5, -3, -3.5, -4],
        [4, 8, -508, -12, -16, 20, 24, -28, 32],
    ]
)
FORMS = {"half": VALUES.half(), "int8": VALUES, "bits": VALUES.sign()}
COMPACT_ROWS = {"a": [0, 1], "b": [2], "no rows": []}


def released_record(row_id):
    number = IDS.index(row_id)
    rows = 0 if row_id == "no rows" else number + 1
    counts = torch.arange(rows * 4, dtype=torch.int32).view(rows, 4) + 100 * number
    values, per_token = (counts - 150) / 7, ("tokens", "top", "added")
    return Record(
        id=row_id,
        columns={column.name: column for column in COLUMNS},
        features={
            "pooled": values[0] if rows else None,
            "tokens": values.bfloat16(),
            "top": -values,
            "added": values.half(),
        },
        positions=dict.fromkeys(per_token, torch.arange(rows, dtype=torch.int32) + 2),
        patches=dict.fromkeys(per_token, counts % 3),
        indices={"top": counts},
        prompt_token_ids=[1, 2, number],
        output_token_ids=[9, number],
        output_text=f"clip {number}",
        frame_times=[0.0, number / 3],
        meta={"label": number, "captions": [row_id]},
    )


def compact_record(row_id):
    """Each form as `[rows, width]`, and the last of those rows as `[width]`."""
    rows, columns, features = COMPACT_ROWS[row_id], {}, {}
    for form, values in FORMS.items():
        dtype, pooled = "float16" if form == "half" else "float32", f"pooled_{form}"
        columns[form] = Column(form, f"final:image+{form}", 9, dtype, one_row=False, per_token=True)
        columns[pooled] = Column(pooled, f"final:image:mean+{form}", 9, dtype, one_row=True, per_token=True)
        features |= {form: values[rows], pooled: values[rows[-1]] if rows else None}
    positions = dict.fromkeys(FORMS, torch.tensor(rows, dtype=torch.int32))
    patches = dict.fromkeys(FORMS, torch.zeros(len(rows), 4, dtype=torch.int32))
    return Record(row_id, columns, features, positions, patches, [1], [], "")


def test_a_store_of_e80630a_opens_whole():
    store = vlmtap.open(FORMAT_1 / "store")
    assert sorted(store.ids()) == ["cat", "chat"] and len(pq.read_table(FORMAT_1 / "store")) == 2
    assert [(failure.id, failure.stage) for failure in store.errors()] == [("lost", "read")]
    cat = store["cat"]
    assert cat.meta == {"label": 2, "image": "cat.jpg", "prompt": None}
    assert cat.features["last"][:2].tolist() == pytest.approx([-0.58057308, 2.4031291])
    assert cat.features["rows"][1, :2].tolist() == pytest.approx([-1.813651, 0.80423933])
    assert cat.positions["rows"].tolist() == [81, 82] and cat.patches["rows"].tolist() == [[-1] * 4] * 2

    (batch,) = store.shuffled("rows")
    order = sorted(range(4), key=lambda row: (batch["ids"][row], batch["positions"][row]))
    by_record = [torch.stack([store[x].features[name] for x in store.ids()]) for name in ("last", "rows")]
    for last, rows in (by_record, (store.matrix("last")[1], batch["features"][order])):
        digest = hashlib.sha256(last.numpy().tobytes() + rows.numpy().tobytes())
        assert digest.hexdigest() == "ce0a339d615bfa4a8ff8c6d6cc43beb79bbdde436f4b424373999321ebfe4ce2"


def test_a_store_of_2059e89_opens_whole():
    store = vlmtap.open(RELEASE)
    assert store.ids() == sorted(record.id for record in store) == IDS and store.summary()["reconciled"]
    assert [(failure.id, failure.stage) for failure in store.errors()] == [("lost.mp4", "decode")]
    for record in (*store, *map(store.__getitem__, IDS)):
        assert_same(record, released_record(record.id))
        assert record.frame_times == released_record(record.id).frame_times
    ids, pooled = store.matrix("pooled")
    assert torch.equal(pooled, torch.stack([released_record(x).features["pooled"] for x in ids]))
    for name in ("tokens", "top", "added"):
        (batch,) = store.shuffled(name)
        rows = zip(batch["ids"], batch["positions"] - 2, strict=True)
        expected = torch.stack([released_record(row_id).features[name][row] for row_id, row in rows])
        assert len(expected) == 12 and torch.equal(batch["features"], expected)


def test_a_store_of_6193223_opens_whole():
    store = vlmtap.open(FORMAT_2)
    assert store.ids() == sorted(record.id for record in store) == list(COMPACT_ROWS)
    for record in (*store, *map(store.__getitem__, COMPACT_ROWS)):
        assert_same(record, compact_record(record.id))
    for form, values in FORMS.items():
        ids, pooled = store.matrix(f"pooled_{form}")
        assert ids == ["a", "b"] and torch.equal(pooled, values[1:].float())
        (batch,) = store.shuffled(form)
        assert torch.equal(batch["features"][batch["positions"].argsort()], values)
