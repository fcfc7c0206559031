"""Every reader and export gives back the floats of `+half`, `+int8` and `+bits` columns, bit for bit."""

import json
from dataclasses import replace

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

import vlmtap
from tests.docs.pages import run_block
from tests.store.compact import COLUMNS, FORMS, IDS, MANIFEST, RECORDS, WIDTH, write_compact
from tests.store.records import assert_same
from tests.store.stores import write
from vlmtap.cli import main
from vlmtap.corpus import CorpusSettings, find_corpus
from vlmtap.store import WriteSession
from vlmtap.store.format import token_row_group

WITH_ROWS = [row_id for row_id in IDS if RECORDS[row_id].features["one_bits"] is not None]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return vlmtap.open(write_compact(tmp_path_factory.mktemp("compact")))


def vectors(name):
    return torch.stack([RECORDS[row_id].features[name] for row_id in WITH_ROWS])


def token_rows(name, ids, positions):
    return torch.stack([RECORDS[x].features[name][at] for x, at in zip(ids, positions, strict=True)])


def test_records_come_back_whole(store):
    assert sorted(record.id for record in store) == IDS
    for record in store:
        assert_same(record, RECORDS[record.id])
        assert_same(store[record.id], record)


@pytest.mark.parametrize("form", FORMS)
def test_vectors_are_floats_in_a_matrix_a_table_and_a_dataset(store, form):
    name = f"one_{form}"
    ids, values = store.matrix(name)
    assert ids == WITH_ROWS and torch.equal(values, vectors(name).float())
    expected = [None if (x := RECORDS[row_id].features[name]) is None else x.tolist() for row_id in IDS]
    assert store.table(name)[name].to_pylist() == expected
    assert store.table(name, ids=[]).num_rows == 0
    items = list(store.dataset([name, form]))
    assert [item["id"] for item in items] == WITH_ROWS
    for item in items:
        assert torch.equal(item[name], RECORDS[item["id"]].features[name].float())
        assert torch.equal(item[form], RECORDS[item["id"]].features[form])


@pytest.mark.parametrize("batch_bytes", [1, 1 << 20])
@pytest.mark.parametrize("form", FORMS)
def test_shuffled_tokens_are_floats(store, form, batch_bytes, monkeypatch):
    monkeypatch.setattr(token_row_group, "_BATCH_BYTES", batch_bytes)
    (batch,) = store.shuffled(form)
    assert len(batch["ids"]) == sum(len(record.features[form]) for record in RECORDS.values())
    assert torch.equal(batch["features"], token_rows(form, batch["ids"], batch["positions"]))


@pytest.mark.parametrize("suffix", ["npy", "safetensors"])
@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: column.name)
def test_exports_are_floats(store, column, suffix, tmp_path):
    path, name = tmp_path / f"x.{suffix}", column.name
    assert main(["export", store.url, str(path), "--column", name]) == 0
    found = torch.from_numpy(np.load(path)) if suffix == "npy" else safetensors.torch.load_file(path)[name]
    labels = pq.read_table(f"{path}.ids.parquet").to_pydict()
    if column.one_row:
        expected = torch.stack([RECORDS[row_id].features[name] for row_id in labels["id"]])
    else:
        expected = token_rows(name, labels["id"], labels["position"])
    assert sorted(set(labels["id"])) == WITH_ROWS
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_ray_gets_floats(store, monkeypatch):
    ray_data = pytest.importorskip("ray.data")

    class Items(list):
        def map_batches(self, read, batch_size):
            return pa.concat_tables(read({"item": self}))

    monkeypatch.setattr(ray_data, "from_items", Items)
    table = store.to_ray(["one_int8", "int8", "bits"])
    assert table.schema.field("bits").metadata[b"dtype"] == b"float32" and len(table) == len(IDS)
    for row in table.to_pylist():
        features = RECORDS[row["id"]].features
        assert row["one_int8"] == (features["one_int8"].tolist() if row["id"] in WITH_ROWS else None)
        assert all(row[form] == features[form].numpy().tobytes() for form in ("int8", "bits"))


def test_plain_readers_get_the_packed_rows(store):
    page = run_block("docs/reference/store.md", "int8_rows")
    query = f"SELECT id, one_half, one_int8, bits FROM '{store.url}/part-*.parquet' ORDER BY id"
    polars = pl.read_parquet(f"{store.url}/part-*.parquet").sort("id")
    for rows in (duckdb.sql(query).fetchall(), polars.select("id", "one_half", "one_int8", "bits").rows()):
        for row_id, half, int8, bits in (row for row in rows if row[0] in WITH_ROWS):
            features = RECORDS[row_id].features
            assert list(half) == features["one_half"].tolist()
            assert page["int8_rows"](int8, WIDTH).tolist() == [features["one_int8"].tolist()]
            assert page["sign_rows"](bits, WIDTH).tolist() == features["bits"].tolist()


def test_only_a_store_with_a_compact_column_has_version_2():
    def version(*columns):
        return json.loads(replace(MANIFEST, columns=columns).to_json())["format_version"]

    assert {version(column) for column in COLUMNS if column.compact} == {2}
    assert version(*(column for column in COLUMNS if not column.compact)) == 1


def test_a_resumed_job_rewrites_packed_rows_unchanged(tmp_path):
    write_compact(tmp_path, finish=False)
    with WriteSession(tmp_path, MANIFEST) as session:
        session.finish()
    assert sorted(pq.read_table(tmp_path)["id"].to_pylist()) == IDS
    for record in vlmtap.open(tmp_path):
        assert_same(record, RECORDS[record.id])


def test_a_packed_vector_of_another_size_is_refused(tmp_path):
    write(tmp_path, MANIFEST, [[RECORDS[WITH_ROWS[0]]]], finish=False)
    (shard,) = tmp_path.glob("part-*")
    table = pq.read_table(shard)
    place, field = table.column_names.index("one_bits"), table.field("one_bits")
    pq.write_table(table.set_column(place, field, pa.array([b"abcd"], field.type)), shard)
    with pytest.raises(vlmtap.StoreError, match="wrong size"):
        vlmtap.open(tmp_path).matrix("one_bits")


@pytest.mark.parametrize("form", ["int8", "bits"])
def test_packed_rows_are_refused_as_a_models_input(store, form):
    with pytest.raises(vlmtap.UsageError, match="cannot be fed back"):
        find_corpus(store.url, CorpusSettings(embeddings_column=form))


def test_inspect_names_the_stored_form(store, capsys):
    assert main(["inspect", store.url]) == 0
    assert {"float16", "scaled_int8", "sign_bits"} <= set(capsys.readouterr().out.split())
