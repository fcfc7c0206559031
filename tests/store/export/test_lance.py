import sys

import pytest
import torch

import vlmtap
from tests.store.compact import IDS, RECORDS, write_compact
from tests.store.stores import RECORDS as MIXED
from tests.store.stores import write_features, write_mixed
from vlmtap.cli import main

lancedb = pytest.importorskip("lancedb")


@pytest.fixture(scope="module")
def compact(tmp_path_factory):
    return write_compact(tmp_path_factory.mktemp("lance"))


def export(store, path, column):
    return main(["export", str(store), str(path), "--column", column, "--format", "lancedb"])


@pytest.mark.parametrize("name", ["int8", "half", "one_bits"])
def test_a_table_has_the_floats_the_labels_and_an_index(compact, tmp_path, name, capsys):
    assert export(compact, tmp_path / "db", name) == 0
    assert "4 of 20 ids have no row" in capsys.readouterr().out
    table = lancedb.connect(tmp_path / "db").open_table(name)
    assert sorted(table.to_arrow().to_pylist(), key=lambda row: row["id"]) == [
        {"id": x, "vector": RECORDS[x].features[name].tolist(), "label": int(x)} for x in IDS if int(x) % 5
    ]
    (index,) = table.list_indices()
    assert index.columns == ["vector"] and table.index_stats(index.name).num_unindexed_rows == 0
    search = table.search(RECORDS["13"].features[name].float().numpy()).limit(3).refine_factor(5)
    assert search.to_list()[0]["id"] == "13"


def test_bfloat16_is_widened(tmp_path):
    assert export(write_mixed(tmp_path / "store", finish=True), tmp_path / "db", "tokens") == 0
    rows = lancedb.connect(tmp_path / "db").open_table("tokens").to_arrow().to_pylist()
    assert rows and all(row["vector"] == MIXED[row["id"]].features["tokens"].tolist() for row in rows)


def test_a_damaged_shard_is_named_and_leaves_nothing(tmp_path, capsys):
    store = write_features(tmp_path / "store", {"a": {"x": torch.full([64], 1.5)}})
    (shard,) = store.glob("part-*")
    values = vlmtap.open(store)["a"].features["x"].numpy().tobytes()
    shard.write_bytes(shard.read_bytes().replace(values, bytes(len(values))))
    assert export(store, tmp_path / "db", "x") == 1
    assert shard.name in capsys.readouterr().err and list(tmp_path.iterdir()) == [store]


def test_nothing_is_overwritten(compact, tmp_path, capsys):
    assert export(compact, tmp_path, "int8") == 2
    assert "exists" in capsys.readouterr().err


def test_the_missing_extra_is_named(compact, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "lancedb", None)
    assert export(compact, tmp_path / "db", "int8") == 2
    assert "extra `lancedb`" in capsys.readouterr().err
