import shutil

import pyarrow.parquet as pq
import pytest

from tests.store.records import MANIFEST, assert_same, make_record, write_shard
from vlmtap.store import Totals, WriteSession, open_store
from vlmtap.store.backends.folder import Folder
from vlmtap.store.format import scratch
from vlmtap.store.format.parquet import CheckedFile
from vlmtap.store.write import writer


@pytest.fixture
def finished(folder, monkeypatch):
    monkeypatch.setattr(scratch, "BATCH_ROWS", 4)  # so that the index has several row groups
    with WriteSession(folder, MANIFEST) as session:
        for number in range(10):
            write_shard(session.target, [f"a{number}", f"é{number}"])
        session.finish()
    return folder


@pytest.fixture
def shards_read(finished, monkeypatch):
    names, real = [], Folder.open

    def counting(self, name):
        if name.startswith("part-"):
            names.append(name)
        return real(self, name)

    monkeypatch.setattr(Folder, "open", counting)
    return names


def test_a_lookup_reads_one_shard_also_in_a_copy(finished, shards_read, tmp_path):
    store = open_store(shutil.copytree(finished, tmp_path / "copy", copy_function=shutil.copy))
    assert len(store) == 20 and "a" not in store and all(row_id in store for row_id in store.ids())
    assert store.summary()["reconciled"]
    assert not shards_read
    assert_same(store["é7"], make_record("é7"))
    assert len(shards_read) == 1


def test_a_rerun_reads_only_new_shards(finished, shards_read):
    with WriteSession(finished, MANIFEST) as session:
        assert session.finish() == Totals(stored=20, failed=0)
    assert not shards_read
    with WriteSession(finished, MANIFEST) as session:
        write_shard(session.target, ["new"])
        summary = open_store(finished).summary()
        assert summary["rows"] == 21 and not summary["reconciled"]
        assert session.finish().stored == 21
    assert len(set(shards_read)) == 1


def test_a_lookup_decodes_one_row_group_and_survives_sorting(folder, monkeypatch):
    monkeypatch.setattr(writer, "ROW_GROUP_ROWS", 2)
    with WriteSession(folder, MANIFEST) as session:
        write_shard(session.target, list("fedcba"), digest="0" * 24)
    store, groups, real = open_store(folder), set(), CheckedFile.read_group
    assert len(store) == 6
    monkeypatch.setattr(CheckedFile, "read_group", lambda f, n, *rest: groups.add(n) or real(f, n, *rest))
    assert_same(store["b"], make_record("b"))
    assert groups == {0, 2}  # the index's only one, and the row's

    (path,) = folder.glob("part-*")
    table = pq.read_table(path).replace_schema_metadata(pq.read_metadata(path).metadata)
    pq.write_table(table.sort_by("id"), path, row_group_size=2)
    assert_same(store["b"], make_record("b"))


def test_a_broken_index_is_rebuilt(finished):
    (finished / "_index/ids.parquet").write_bytes(b"")
    assert len(open_store(finished)) == 20
    with WriteSession(finished, MANIFEST) as session:
        assert session.finish().stored == 20
    assert open_store(finished).summary()["reconciled"]
