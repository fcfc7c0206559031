"""Stores that earlier releases wrote. Never write them again.

`format_1/store` is as e80630a wrote it, from the first three of `rows.jsonl`.
`release_2059e89` is as that commit's writer stored `released_record` of each of `IDS`.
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
RELEASE = Path(__file__).with_name("release_2059e89")
IDS = ["a.mp4", "b.mp4", "no rows", "é/c.mp4", "é/d.mp4"]
COLUMNS = (
    Column("pooled", "final:image:mean", 4, "float32", one_row=True, per_token=True),
    Column("tokens", "layer.1:image", 4, "bfloat16", one_row=False, per_token=True),
    Column("top", "final:image+logits+top4", 4, "float32", one_row=False, per_token=True),
    Column("added", "layer.2:image", 4, "float16", one_row=False, per_token=True),
)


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
