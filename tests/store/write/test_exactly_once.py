import itertools
import shutil

import pytest

from tests.store.records import MANIFEST, assert_same, make_record, plain_rows, write_shard
from vlmtap.errors import StoreError, UnavailableError
from vlmtap.store import ShardWriter, Totals, WriteSession, open_store, read_shard_ids, write_failures
from vlmtap.store.backends.folder import Folder, FolderUpload
from vlmtap.store.format import scratch
from vlmtap.types.record import Failure


def plain_ids(url, prefix="part-"):
    return [row["id"] for row in plain_rows(url, prefix)]


def test_the_first_complete_write_wins(url):
    with WriteSession(url, MANIFEST) as session:
        assert write_shard(session.target, ["a", "b"], text="first") > 0
        assert write_shard(session.target, ["b", "a"], text="second") == 0
        assert write_shard(session.target, [], batch=["c"]) == 0
        (name,) = session.shards()
    assert read_shard_ids(url, name).to_pylist() == ["a", "b"]
    assert [row["output_text"] for row in plain_rows(url)] == ["first", "first"]


def test_a_shard_with_part_of_its_batch_does_not_hide_the_rest(url):
    with WriteSession(url, MANIFEST) as session:
        retry = ShardWriter(session.target, ["a", "b"])
        assert not retry.exists() and retry.stored_ids() == set()
        write_shard(session.target, ["a"], batch=["a", "b"])
        with pytest.raises(UnavailableError):
            write_shard(session.target, ["a", "b"])
        assert retry.exists() and retry.stored_ids() == {"a"}
        write_shard(session.target, ["b"])
    assert plain_ids(url) == ["a", "b"]


def test_overlapping_shards_show_each_id_once(url, monkeypatch):
    monkeypatch.setattr(scratch, "BATCH_ROWS", 2)  # so that equal ids straddle batches
    with WriteSession(url, MANIFEST) as session:
        for ids in ("abc", "bcd", "cd", "de"):
            write_shard(session.target, list(ids), text=ids)
        unfinished = open_store(url)
        seen = sorted(unfinished, key=lambda record: record.id)
        assert [record.id for record in seen] == unfinished.ids() == list("abcde")
        assert session.finish() == Totals(stored=5, failed=0)
    assert plain_ids(url) == list("abcde")
    finished = open_store(url)
    for record in seen:
        assert_same(finished[record.id], record)


def test_a_row_of_a_finished_job_is_never_replaced(folder):
    with WriteSession(folder, MANIFEST) as session:
        write_shard(session.target, ["a"], text="first")
        session.finish()
    with WriteSession(folder, MANIFEST) as session:
        for other in "bcdefgh":
            write_shard(session.target, ["a", other], text="second")
        assert_same(open_store(folder)["h"], make_record("h", text="second"))
        assert session.finish().stored == 8
    assert [row["output_text"] for row in plain_rows(folder) if row["id"] == "a"] == ["first"]


def test_errors_keep_the_newest_cause_until_the_row_is_stored(url):
    with WriteSession(url, MANIFEST) as session:
        write_failures(session.target, [Failure(name, "read", "old") for name in "abc"])
        assert session.finish() == Totals(stored=0, failed=3)
    expected = [Failure("b", "decode", "newest"), Failure("c", "read", "old")]
    with WriteSession(url, MANIFEST) as session:
        write_shard(session.target, ["a"])
        assert [failure.id for failure in open_store(url).errors()] == ["b", "c"]
        write_failures(session.target, [Failure("b", "engine", "newer")])
        write_failures(session.target, expected[:1])
        assert open_store(url).errors() == expected and not open_store(url).summary()["reconciled"]
        assert session.finish() == Totals(stored=1, failed=2)
    assert [Failure(**row) for row in plain_rows(url, "_errors/")] == open_store(url).errors() == expected


def test_a_failure_whose_name_is_not_unicode_is_listed(folder):
    with WriteSession(folder, MANIFEST) as session:
        write_failures(session.target, [Failure("caf\udce9.jpg", "read", "bad name")])
    assert open_store(folder).errors() == [Failure("caf\\udce9.jpg", "read", "bad name")]


def test_a_deleted_shard_is_missed_and_can_be_written_again(folder):
    with WriteSession(folder, MANIFEST) as session:
        write_shard(session.target, ["a"])
        write_shard(session.target, ["b"])
        session.finish()
        (folder / ShardWriter(session.target, ["a"]).name).unlink()
    store = open_store(folder, partial=True)
    assert store.ids() == ["b"]
    with pytest.raises(KeyError):
        store["a"]
    with WriteSession(folder, MANIFEST) as session:
        write_shard(session.target, ["a", "c"])
        assert session.finish().stored == 3
    assert_same(open_store(folder)["a"], make_record("a"))


def test_a_straggler_cannot_add_rows_after_the_finish(url):
    with WriteSession(url, MANIFEST) as session:
        target = session.target
        write_shard(target, ["a"])
        session.finish()
        with pytest.raises(StoreError, match="no longer holds the lease"):
            write_shard(target, ["a", "b"])
    assert plain_ids(url) == ["a"]


class Killed(BaseException):
    pass


def test_dying_at_any_step_of_the_finish_loses_nothing(tmp_path, monkeypatch):
    with WriteSession(tmp_path / "start", MANIFEST) as session:
        for ids in ("ab", "bc", "b"):
            write_shard(session.target, list(ids))
        write_failures(session.target, [Failure("a", "read", "gone"), Failure("z", "read", "gone")])

    def mortal(method, steps):
        def step(self, *arguments, **options):
            name = arguments[0] if arguments else str(self._path)
            if "_lease/" not in name and next(steps) == 0:
                raise Killed
            return method(self, *arguments, **options)

        return step

    for survives in itertools.count():
        folder = shutil.copytree(tmp_path / "start", tmp_path / str(survives))
        steps = itertools.count(survives, -1)
        try:
            with WriteSession(folder, MANIFEST) as session, monkeypatch.context() as patch:
                patch.setattr(Folder, "delete", mortal(Folder.delete, steps))
                patch.setattr(FolderUpload, "publish", mortal(FolderUpload.publish, steps))
                session.finish()
            break
        except Killed:
            with WriteSession(folder, MANIFEST) as session:
                assert session.finish() == Totals(stored=3, failed=1)
            assert plain_ids(folder) == ["a", "b", "c"] and plain_ids(folder, "_errors/") == ["z"]
    assert survives >= 4
