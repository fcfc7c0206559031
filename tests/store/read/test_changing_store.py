"""What readers give while a job rewrites shards, and after one was killed."""

import pickle
import shutil
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
import torch

from tests.store.records import MANIFEST, assert_same, make_record, write_shard
from tests.store.write.test_additions import adding, begin, fill
from vlmtap.cli import main
from vlmtap.errors import StoreError, UsageError
from vlmtap.store import ShardWriter, WriteSession, open_location, open_store, write_failures
from vlmtap.store.export.arrays import export_column
from vlmtap.store.format.shards import shard_name
from vlmtap.store.read.store import scan_column
from vlmtap.store.write.writer import remove_rows
from vlmtap.tools.search.neighbours import nearest
from vlmtap.types.record import Failure

SHARD = shard_name("abc")
READERS = {
    "iteration": list,
    "matrix": lambda store: store.matrix("pooled"),
    "chosen rows": lambda store: store.matrix("pooled", ids=["a", "b"]),
    "table": lambda store: store.table(),
    "dataset": lambda store: list(pickle.loads(pickle.dumps(store.dataset("tokens")))),
    "shuffled": lambda store: list(store.shuffled()),
    "search": lambda store: nearest(scan_column(store, "pooled"), torch.ones(1, 4).numpy(), 9)[0],
}


def write_store(url):
    with WriteSession(url, MANIFEST) as session:
        write_shard(session.target, list("abc"))
        write_shard(session.target, list("de"))
        session.finish()
    return url


def take_out_a_row(target):
    remove_rows(target, SHARD, {"a"})


def take_out_the_shard(target):
    remove_rows(target, SHARD, set("abc"))


def replace_by_as_many_bytes(target):
    size = len(target.location.read(SHARD))
    take_out_the_shard(target)
    writer = ShardWriter(target, list("abc"))
    for record in map(make_record, "abc"):
        writer.write(replace(record, meta=record.meta | {"label": 77}))
    assert writer.commit() == size


@pytest.mark.parametrize("change", [take_out_a_row, take_out_the_shard, replace_by_as_many_bytes])
@pytest.mark.parametrize("place", ["folder", "s3_url"])
def test_every_reader_says_that_a_listed_shard_has_changed(request, tmp_path, place, change):
    url = write_store(tmp_path / "run" if place == "folder" else request.getfixturevalue(place))
    store = open_store(url)
    assert len(store) == 5
    with WriteSession(url, MANIFEST) as session:
        change(session.target)
    for read in READERS.values():
        with pytest.raises(StoreError, match="open the store again"):
            read(store)
    with pytest.raises(StoreError, match="open the store again"):
        export_column(store.url, scan_column(store, "pooled"), tmp_path / "x.npy")
    assert_same(store["d"], make_record("d"))
    if change is not replace_by_as_many_bytes:
        with pytest.raises(StoreError, match="open the store again"):
            store["a"]


def test_new_shards_do_not_disturb_a_reader(tmp_path):
    store = open_store(write_store(tmp_path))
    assert len(store) == 5
    with WriteSession(tmp_path, MANIFEST) as session:
        write_shard(session.target, ["f"])
        session.finish()
    assert sorted(record.id for record in store) == store.matrix()[0] == list("abcde")


@pytest.fixture(scope="module")
def with_added_taps(tmp_path_factory):
    with adding(folder := begin(tmp_path_factory.mktemp("added"))) as session:
        fill(session, ["fa", "bed", "cb"])
        session.finish()
    return folder


def export(folder, column, *flags):
    return main(["export", str(folder), str(folder.with_name(f"{column}.npy")), "--column", column, *flags])


def assert_added_taps_of(ids, folder):
    store = open_store(folder, partial=True)
    assert store.matrix("pooled")[0] == store.dataset("tokens").ids == ids
    assert sorted(hit.id for hit in READERS["search"](store)) == ids
    assert sorted(row_id for batch in store.shuffled() for row_id in batch["ids"]) == sorted(ids * 3)
    assert store.summary()["added"][0]["rows"] == len(ids)
    assert export(folder, "pooled", "--partial") == 0
    assert sorted(pq.read_table(folder.with_name("pooled.npy.ids.parquet"))["id"].to_pylist()) == ids


def test_added_taps_of_ids_that_have_left_the_store_are_not_read(with_added_taps, tmp_path):
    folder = shutil.copytree(with_added_taps, tmp_path / "run")
    open_location(folder).delete(SHARD)
    assert_added_taps_of(list("def"), folder)


def test_added_taps_of_other_tokens_are_not_read_before_their_job_ends(tmp_path, caplog):
    changes = {"a": {"prompt_token_ids": [1]}, "b": {"output_token_ids": [9, 8]}}
    with adding(folder := begin(tmp_path / "run")) as session:
        fill(session, ["abc", "def"], lambda record: replace(record, **changes.get(record.id, {})))
    assert_added_taps_of(list("cdef"), folder)
    assert "2 of 6 rows" in caplog.text


def test_export_of_an_unfinished_store_needs_partial(tmp_path, capsys):
    with WriteSession(folder := write_store(tmp_path / "run"), MANIFEST) as session:
        write_shard(session.target, ["f"])
    assert export(folder, "pooled") == 2 and "--partial" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert export(folder, "pooled", "--partial") == 0 and "[6, 4]" in capsys.readouterr().out


def test_export_counts_the_rows_that_failed(tmp_path, capsys):
    with WriteSession(folder := write_store(tmp_path / "run"), MANIFEST) as session:
        write_failures(session.target, [Failure("z", "read", "no such file")])
        session.finish()
    assert export(folder, "pooled") == 0 and "1 of the corpus's rows failed" in capsys.readouterr().out


def test_a_store_of_the_service_has_no_job_to_finish(tmp_path):
    with WriteSession(tmp_path / "run", replace(MANIFEST, settings={"written_by": "service"})) as session:
        write_shard(session.target, ["a"])
    assert export(tmp_path / "run", "pooled") == 0


@pytest.mark.parametrize(
    ("ids", "failed", "finish", "status"),
    [("abcdef", "", False, 2), ("abcde", "", True, 2), ("abcde", "f", True, 0)],
)
def test_an_added_tap_is_exported_once_each_row_has_it_or_has_failed(tmp_path, ids, failed, finish, status):
    with adding(folder := begin(tmp_path / "run")) as session:
        fill(session, [ids])
        write_failures(session.target, [Failure(row_id, "capture", "overflow") for row_id in failed])
        if finish:
            session.finish()
    assert (export(folder, "first"), export(folder, "pooled")) == (0, status)


def test_several_ranks_refuse_a_store_that_a_job_is_writing(tmp_path):
    with WriteSession(write_store(tmp_path), MANIFEST) as session:
        assert len(open_store(tmp_path).shuffled(rank=0, world_size=2)) == 1  # as while taps are added
        write_shard(session.target, ["f"])
        assert len(open_store(tmp_path).shuffled()) == 1
        with pytest.raises(UsageError, match="a job is writing"):
            open_store(tmp_path).shuffled(rank=0, world_size=2)
    assert len(open_store(tmp_path).shuffled(rank=0, world_size=2)) == 1
