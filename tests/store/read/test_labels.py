"""Matrices, tables and datasets whose rows and labels are in one order."""

import pickle
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader

import vlmtap
from tests.store.records import MANIFEST, make_record
from tests.store.stores import IDS, RECORDS, write, write_features
from vlmtap.store.format.parquet import CheckedFile

CHOSEN = [IDS[n] for n in (29, 10, 1, 10, 20)]


def pooled(ids):
    return torch.stack([RECORDS[row_id].features["pooled"] for row_id in ids])


@pytest.fixture(scope="module")
def store(mixed):
    return vlmtap.open(mixed)


@pytest.mark.parametrize("kind", [list, iter, np.array, pa.array])
def test_a_matrix_follows_the_given_ids(store, kind):
    ids, values = store.matrix("pooled", ids=kind(CHOSEN))
    assert ids == CHOSEN and torch.equal(values, pooled(CHOSEN))


def test_only_the_row_groups_of_the_given_ids_are_read(store, monkeypatch):
    fields, real = [], CheckedFile.read_group
    monkeypatch.setattr(CheckedFile, "read_group", lambda f, n, read: fields.extend(read) or real(f, n, read))
    store.matrix("pooled", ids=[IDS[1]])
    assert fields.count("pooled") == 1


@pytest.mark.parametrize(
    ("ids", "cause"),
    [([IDS[1], "x"], "no row 'x'"), (IDS[:2], f"no value.*{IDS[0]}"), ([1], "strings"), (IDS[1], "a list")],
)
def test_a_given_id_is_never_left_out(store, ids, cause):
    for read in (store.matrix, store.dataset):
        with pytest.raises(vlmtap.UsageError, match=cause):
            read("pooled", ids=ids)


def test_a_range_of_blocks_is_stacked_by_number(tmp_path):
    taps = {f"h_{n}": f"layer.{n}:last" for n in (10, 2, 9)} | {"h_1": "final:last"}
    taps |= {f"t_{n}": f"layer.{n}:all" for n in (1, 0)}
    row = {name: torch.full([2] if name[0] == "h" else [3, 2], float(name[2:])) for name in taps}
    store = vlmtap.open(write_features(tmp_path, {"a": row}, taps))
    for name in ("h", "layer.*:last"):
        assert store.matrix(name)[1].tolist() == [[[2, 2], [9, 9], [10, 10]]]
    assert store.matrix(["h_9", "h_1"])[1].tolist() == [[[9, 9], [1, 1]]]
    assert store.table("h").column_names == ["id", "h_2", "h_9", "h_10"]
    item = store.dataset(["h", "t"])[0]
    assert item["h"][:, 0].tolist() == [2, 9, 10] and item["t"].tolist() == [[[0, 0], [1, 1]]] * 3


def test_a_table_has_each_id_once_with_its_labels(store):
    def row(record):
        values = record.features["pooled"]
        return {"id": record.id, **record.meta, "pooled": None if values is None else values.tolist()}

    assert store.table().to_pylist() == [row(RECORDS[row_id]) for row_id in IDS]
    assert store.table(["label", "pooled"], CHOSEN).to_pylist() == [row(RECORDS[row_id]) for row_id in CHOSEN]
    assert store.table("output_text", []).column_names == ["id", "label", "captions", "output_text"]


def test_a_corpus_column_does_not_hide_one_of_the_stores(tmp_path):
    manifest = replace(MANIFEST, meta_type=pa.struct({"id": pa.int64(), "pooled": pa.int64()}))
    write(tmp_path, manifest, [[replace(make_record("a"), meta={"id": 1, "pooled": 2})]])
    (row,) = vlmtap.open(tmp_path).table().to_pylist()
    assert (row["id"], row["meta.id"], row["meta.pooled"], len(row["pooled"])) == ("a", 1, 2, 4)


def test_a_dataset_batches_vectors_with_their_labels(store):
    (batch,) = DataLoader(store.dataset("pooled", meta=["label"]), batch_size=99, shuffle=True)
    assert sorted(batch["id"]) == store.matrix()[0] and torch.equal(batch["pooled"], pooled(batch["id"]))
    assert batch["label"].tolist() == [RECORDS[row_id].meta["label"] for row_id in batch["id"]]
    with pytest.raises(vlmtap.UsageError, match=r"'lable'.*label, captions"):
        store.dataset("pooled", meta=["lable"])


def test_a_dataset_reads_tokens_as_they_are_asked_for(store):
    dataset = pickle.loads(pickle.dumps(store.dataset("tokens", ids=IDS[::-1])))
    for item, row_id in zip(dataset, IDS[::-1], strict=True):
        assert torch.equal(item["tokens"], RECORDS[row_id].features["tokens"])
        assert torch.equal(item["_positions_tokens"], RECORDS[row_id].positions["tokens"])
