"""`format_1/store` is as e80630a wrote it, from the first three of `rows.jsonl`. Never write it again."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest

import vlmtap

FORMAT_1 = Path(__file__).with_name("format_1")


def test_a_format_1_store_opens_whole():
    store = vlmtap.open(FORMAT_1 / "store")
    assert sorted(store.ids()) == ["cat", "chat"] and len(pq.read_table(FORMAT_1 / "store")) == 2
    assert [(failure.id, failure.stage) for failure in store.errors()] == [("lost", "read")]
    cat = store["cat"]
    assert cat.meta == {"label": 2, "image": "cat.jpg", "prompt": None}
    assert cat.features["last"][:2].tolist() == pytest.approx([-0.58057308, 2.4031291])
    assert cat.features["rows"][1, :2].tolist() == pytest.approx([-1.813651, 0.80423933])
    assert cat.positions["rows"].tolist() == [81, 82] and cat.patches["rows"].tolist() == [[-1] * 4] * 2
