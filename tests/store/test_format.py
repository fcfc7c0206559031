import json
import pickle
import subprocess
import sys
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
import torch

from tests.store.records import COLUMNS, MANIFEST, assert_same, make_record, write_shard
from vlmtap.errors import RequestError, StoreError, UsageError
from vlmtap.store import Manifest, ShardWriter, WriteSession, open_store, write_failures
from vlmtap.store.write import writer as writer_module
from vlmtap.types.record import Failure


def store_records(url, records, manifest=MANIFEST):
    with WriteSession(url, manifest) as session:
        writer = ShardWriter(pickle.loads(pickle.dumps(session.target)), [record.id for record in records])
        for record in records:
            writer.write(record)
        size = writer.commit()
        session.finish()
    return size


def test_records_come_back_as_written(url):
    sizes = {"cats/é 1.jpg": 3, "nothing selected": 0, "it's; --": 1, "": 2, "long" * 2000: 1}
    records = [make_record(row_id, rows) for row_id, rows in sizes.items()]
    size = store_records(url, records)

    store = pickle.loads(pickle.dumps(open_store(url)))
    assert len(store) == 5 and store.ids() == sorted(sizes)
    for iterated, record in zip(store, records, strict=True):
        assert_same(iterated, record)
        assert_same(store[record.id], record)
        assert record.id in store
    assert "dogs/1.jpg" not in store and 0 not in store
    with pytest.raises(KeyError):
        store["dogs/1.jpg"]
    assert tuple(store.columns.values()) == COLUMNS and store.settings["model"] == "tiny"
    summary = json.loads(json.dumps(store.summary()))
    assert [summary[key] for key in ("rows", "failed", "shards", "bytes")] == [5, 0, 1, size]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_every_bit_pattern_survives(folder, dtype):
    bits = torch.arange(-(2**15), 2**15).to(torch.int16)
    record = make_record("a", rows=bits.view(getattr(torch, dtype)).numel() // 4)
    # Not contiguous, as a slice of a larger capture would be.
    record.features["tokens"] = bits.view(getattr(torch, dtype)).view(-1, 4).T.contiguous().T
    store_records(folder, [record], replace(MANIFEST, columns=(COLUMNS[0], replace(COLUMNS[1], dtype=dtype))))
    assert torch.equal(open_store(folder)["a"].features["tokens"].view(torch.int16).flatten(), bits)


PLAIN_READER = """
import json, sys
import duckdb, numpy as np, pyarrow.parquet as pq

table = pq.read_table(sys.argv[1]).sort_by("id")
query = "SELECT id, pooled, tokens, meta FROM read_parquet(?) ORDER BY id"
by_duckdb = duckdb.execute(query, [sys.argv[1] + "/*.parquet"]).fetchall()
by_arrow = [tuple(row.values()) for row in table.select(["id", "pooled", "tokens", "meta"]).to_pylist()]
assert by_duckdb == by_arrow
assert table.schema.field("tokens").metadata[b"dtype"] == b"bfloat16"
assert "vlmtap" not in sys.modules
widened = (np.frombuffer(by_arrow[0][2], "<u2").astype("<u4") << 16).view("<f4")
errors = duckdb.execute("FROM read_parquet(?)", [sys.argv[1] + "/_errors/*.parquet"]).fetchall()
print(json.dumps([[row[1] for row in by_arrow], widened.tolist(), errors]))
"""


def test_pyarrow_and_duckdb_read_the_folder_without_vlmtap(folder):
    large = make_record("a", rows=1)
    large.features["tokens"][0] = torch.tensor([70_000, -70_000, 1, 0])
    with WriteSession(folder, MANIFEST) as session:
        writer = ShardWriter(session.target, ["a", "b"])
        writer.write(make_record("b", rows=0))
        writer.write(large)
        writer.commit()
        write_shard(session.target, ["c"], rows=0)
        write_failures(session.target, [Failure("d", "decode", "truncated")])
        session.finish()

    output = subprocess.check_output([sys.executable, "-c", PLAIN_READER, folder], cwd=folder)
    assert json.loads(output) == [
        [large.features["pooled"].tolist(), None, None],
        [70_144, -70_144, 1, 0],  # the nearest bfloat16
        [["d", "decode", "truncated"]],
    ]


def test_describing_a_store_imports_nothing_heavy(folder):
    store_records(folder, [make_record("a")])
    script = (
        "import sys, vlmtap.store; vlmtap.store.open_store(sys.argv[1]).summary();"
        "print(sys.modules.keys() & {'ray', 'vllm', 'torch', 'boto3', 'duckdb'})"
    )
    assert subprocess.check_output([sys.executable, "-c", script, folder], text=True) == "set()\n"


def test_a_corpus_without_columns_of_its_own(folder):
    record = replace(make_record("a"), meta={})
    store_records(folder, [record], replace(MANIFEST, meta_type=None))
    assert_same(open_store(folder)["a"], record)


def test_row_groups_are_bounded_in_bytes(folder, monkeypatch):
    monkeypatch.setattr(writer_module, "ROW_GROUP_BYTES", 5000)
    records = [make_record(str(number), rows=100) for number in range(6)]
    store_records(folder, records)
    assert pq.ParquetFile(next(folder.glob("part-*"))).num_row_groups == 3
    assert_same(open_store(folder)["5"], records[5])


def test_size_counts_buffered_and_written_rows(folder, monkeypatch):
    monkeypatch.setattr(writer_module, "ROW_GROUP_ROWS", 2)
    ids, sizes = list("abcde"), []
    with WriteSession(folder, Manifest({}, (replace(COLUMNS[0], width=25_000),))) as session:
        writer = ShardWriter(session.target, ids)
        for row_id in ids:
            writer.write(replace(make_record(row_id), features={"pooled": torch.ones(25_000)}, meta={}))
            sizes.append(writer.size)
        writer.commit()
    assert sizes == pytest.approx(range(100_000, 600_000, 100_000), rel=0.02)
    assert pq.ParquetFile(folder / writer.name).num_row_groups == 3


@pytest.mark.parametrize(
    "change",
    [
        {"id": "good"},
        {"id": "not in the batch"},
        {"meta": {"label": "seven"}},
        {"meta": {"label": 1.5}},
        {"meta": {"unknown": 1}},
        {"features": {}},
        {"features": {"pooled": torch.zeros(5), "tokens": torch.zeros(3, 4).bfloat16()}},
        {"features": {"pooled": torch.zeros(4), "tokens": torch.zeros(3, 4).half()}},
        {"positions": {"tokens": torch.zeros(2, dtype=torch.int32)}},
    ],
)
def test_a_record_that_does_not_fit_fails_alone(folder, change):
    with WriteSession(folder, MANIFEST) as session:
        writer = ShardWriter(session.target, ["good", "bad"])
        writer.write(make_record("good"))
        with pytest.raises(RequestError):
            writer.write(replace(make_record("bad"), **change))
        writer.commit()
    assert open_store(folder).ids() == ["good"]


@pytest.mark.parametrize("name", ["id", "Meta", "POOLED"])
def test_a_tap_cannot_take_another_columns_name(name):
    with pytest.raises(UsageError, match=name):
        Manifest({}, (COLUMNS[0], replace(COLUMNS[1], name=name)), None, {})


def test_what_cannot_be_opened_says_why(folder):
    with pytest.raises(UsageError, match="not a vlmtap store"):
        open_store(folder)
    store_records(folder, [make_record("a")])
    shard = next(folder.glob("part-*"))
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(StoreError, match=f"{shard.name} cannot be read"):
        len(open_store(folder))
    (folder / "_vlmtap.json").write_text('{"format_version": 3}')
    with pytest.raises(UsageError, match=r"format 3.*upgrade"):
        open_store(folder)
    (folder / "_vlmtap.json").write_text("{")
    with pytest.raises(UsageError, match="damaged"):
        open_store(folder)


@pytest.mark.cluster
def test_to_ray_gives_each_id_once(folder):
    from vlmtap.deployments.cluster import connect

    with WriteSession(folder, MANIFEST) as session:
        write_shard(session.target, ["a", "b"])
        write_shard(session.target, ["b", "c"])
        write_shard(session.target, ["d"], rows=0)
    with connect(new=True):
        rows = sorted(open_store(folder).to_ray(["pooled"]).take_all(), key=lambda row: row["id"])
    assert [row["id"] for row in rows] == ["a", "b", "c", "d"]
    assert rows[1].keys() == {"id", "pooled"}
    assert list(rows[1]["pooled"]) == make_record("b").features["pooled"].tolist()
    assert rows[3]["pooled"] is None
