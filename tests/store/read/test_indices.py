"""The columns that a `+topK` tap picked come back with its values."""

from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import vlmtap
from tests.store.records import assert_same
from tests.store.stores import write
from vlmtap.cli import main
from vlmtap.corpus import CorpusSettings, find_corpus
from vlmtap.errors import CaptureError
from vlmtap.store import Manifest
from vlmtap.store.read.store import scan_column
from vlmtap.tools.search.neighbours import nearest
from vlmtap.types.record import Column, Record

COLUMNS = {
    "top": Column("top", "final:image+head[sae]+max+top3", 3, "float32", one_row=True, per_token=True),
    "lens": Column("lens", "layer.1:all+logits+top1", 1, "float32", one_row=False, per_token=True),
}
MANIFEST = Manifest({}, tuple(COLUMNS.values()))


def top_record(rows):
    """With no rows, `top` is null."""
    dense = torch.rand(rows + 1, 9, generator=torch.Generator().manual_seed(rows))
    tops = {"lens": dense[1:].topk(1)} | ({"top": dense[0].topk(3)} if rows else {})
    positions = torch.arange(rows, dtype=torch.int32)
    features = {"top": None} | {name: top.values for name, top in tops.items()}
    indices = {name: top.indices.int() for name, top in tops.items()}
    labels = {"lens": positions}, {"lens": positions[:, None].repeat(1, 4)}
    return Record(str(rows), COLUMNS, features, *labels, [1], [], "", indices=indices)


RECORDS = [top_record(rows) for rows in range(8)]
PICKED = torch.stack([record.indices["top"] for record in RECORDS[1:]])
LENS = {(r.id, n): row for r in RECORDS for n, row in enumerate(r.indices["lens"].tolist())}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    batches = [RECORDS[:5][::-1], RECORDS[3:]]
    return vlmtap.open(write(tmp_path_factory.mktemp("top"), MANIFEST, batches, finish=False))


def test_records_and_matrices(store):
    for record in store:
        assert_same(record, RECORDS[int(record.id)])
    torch.testing.assert_close(store.matrix("top", indices=True)[1], PICKED)
    assert store.table()["_indices_top"].to_pylist() == [None, *PICKED.tolist()]
    item = store.dataset(["top", "lens"])[2]
    torch.testing.assert_close({name: item[f"_indices_{name}"] for name in COLUMNS}, RECORDS[3].indices)


def test_shuffled_batches(store):
    found = {}
    for batch in store.shuffled(batch_size=5, buffer_bytes=400):
        keys = zip(batch["ids"], batch["positions"].tolist(), strict=True)
        found |= zip(keys, batch["indices"].tolist(), strict=True)
    assert found == LENS


def test_exports(store, tmp_path):
    for name in COLUMNS:
        assert main(["export", store.url, str(tmp_path / f"{name}.npy"), "--column", name, "--partial"]) == 0
    top, lens = (pq.read_table(tmp_path / f"{name}.npy.ids.parquet") for name in COLUMNS)
    assert top.sort_by("id")["indices"].to_pylist() == PICKED.tolist()
    assert {(row["id"], row["position"]): row["indices"] for row in lens.to_pylist()} == LENS


def test_search_compares_values_of_the_same_column(store):
    ids, values = store.matrix("top")
    dense = torch.zeros(len(ids), 9).scatter(1, PICKED.long(), values)
    cosines = torch.cosine_similarity(dense, torch.tensor([[0.0, 1, 0, 3, 2, 0, 0, 0, 0]]))
    (hits,) = nearest(scan_column(store, "top"), np.array([[3.0, 2, 1]]), 9, np.array([[3, 4, 1]]))
    found = {hit.id: hit.score for hit in hits}
    assert found == pytest.approx(dict(zip(ids, cosines.tolist(), strict=True)), abs=1e-6)


def test_indices_are_no_column_of_a_store_that_is_read_as_a_corpus(store):
    assert find_corpus(store.url, CorpusSettings(embeddings_column="lens")).meta_type is None


def test_a_record_without_its_indices_is_refused(tmp_path):
    with pytest.raises(CaptureError, match="indices of top"):
        write(tmp_path, MANIFEST, [[replace(RECORDS[2], indices={})]])
