import shutil
from dataclasses import replace

import pytest

from tests.store.records import COLUMNS, MANIFEST, make_record, plain_rows, write_shard
from vlmtap.errors import StoreError, UsageError
from vlmtap.store import ShardWriter, WriteSession, check_writable, open_location, write_failures
from vlmtap.store.format import lease
from vlmtap.store.write import writer as writer_module
from vlmtap.types.record import Failure


def enter_and_die(url):
    """A session whose process was killed: it neither renews nor releases its lease."""
    session = WriteSession(url, MANIFEST).__enter__()
    session._lease._stop.set()
    session._lease._thread.join()
    return session


def test_a_second_job_is_refused_while_the_first_lives(url, quick_lease, monkeypatch):
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 60)
    with WriteSession(url, MANIFEST) as first:
        with pytest.raises(UsageError, match="another job"), WriteSession(url, MANIFEST):
            pass
        first.check()
        assert write_shard(first.target, ["a"])


def test_a_dead_job_is_waited_out_and_its_late_writes_are_refused(url, quick_lease):
    dead = enter_and_die(url)
    with WriteSession(url, MANIFEST) as session:
        with pytest.raises(StoreError, match="no longer holds the lease"):
            write_shard(dead.target, ["a"])
        with pytest.raises(StoreError, match="no longer holds the lease"):
            write_failures(dead.target, [Failure("a", "engine", "late")])
        with pytest.raises(StoreError, match="no longer holds the lease"):
            dead.finish()
        write_shard(session.target, ["b"])
    assert [row["id"] for row in plain_rows(url)] == ["b"] and not plain_rows(url, "_errors/")


def test_a_write_that_passed_the_check_before_a_takeover_still_fails(folder, quick_lease):
    dead = enter_and_die(folder)
    upload = dead.target.location.upload("part-late.parquet")

    def stall_after_the_check():
        dead.target.check()
        with WriteSession(folder, MANIFEST):
            pass

    with pytest.raises(StoreError):
        upload.publish(replace=False, guard=stall_after_the_check)
    upload.discard()
    assert not list(folder.glob("part-*"))


def test_a_job_learns_that_its_lease_is_gone(folder, quick_lease):
    with WriteSession(folder, MANIFEST) as session:
        with session._lease._lock:
            shutil.rmtree(folder / "_lease")
        session._lease._thread.join()
        with pytest.raises(StoreError, match="no longer holds the lease"):
            session.check()


def test_temporary_files_are_removed_by_an_abort_or_by_the_next_job(folder, monkeypatch):
    monkeypatch.setattr(writer_module, "ROW_GROUP_BYTES", 1)
    with WriteSession(folder, MANIFEST) as session:
        aborted, abandoned = ShardWriter(session.target, ["a"]), ShardWriter(session.target, ["b"])
        aborted.write(make_record("a"))
        abandoned.write(make_record("b"))
        aborted.abort()
        with pytest.raises(StoreError, match="aborted"):
            aborted.commit()
    assert len(list(folder.glob("_tmp/*"))) == 1
    with WriteSession(folder, MANIFEST) as session:
        assert not list(folder.glob("_tmp/*")) and not session.shards()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"settings": {**MANIFEST.settings, "model": "big"}}, "model was 'tiny', now 'big'"),
        ({"settings": {"model": "tiny", "sampling": {"stop": ["b"]}}}, "sampling stop was"),
        ({"columns": COLUMNS[:1]}, "column tokens was 'layer.1:all.*now absent"),
        ({"meta_type": None}, "corpus column label was 'int64'"),
    ],
)
def test_other_settings_are_refused_with_the_difference(folder, change, message):
    with WriteSession(folder, MANIFEST):
        pass
    with pytest.raises(UsageError, match=message), WriteSession(folder, replace(MANIFEST, **change)):
        pass


def test_versions_and_the_order_of_taps_may_differ(folder):
    with WriteSession(folder, MANIFEST):
        pass
    with WriteSession(folder, replace(MANIFEST, columns=COLUMNS[::-1], versions={})) as session:
        assert session.target.manifest.columns == COLUMNS


def test_a_place_that_holds_other_files_is_left_alone(url):
    location = open_location(url)
    check_writable(url)
    assert not list(location.list())
    location.put("photos/cat.jpg", b"cat", replace=False)
    with pytest.raises(UsageError, match=r"photos/cat\.jpg"):
        check_writable(url)
    with pytest.raises(UsageError, match="not a vlmtap store"), WriteSession(url, MANIFEST):
        pass
    assert [file.name for file in location.list()] == ["photos/cat.jpg"]


@pytest.mark.parametrize("place", ["", "gs://bucket/run", "s3://", "s3:/bucket", __file__, f"{__file__}/run"])
def test_a_place_that_cannot_be_a_store(place):
    with pytest.raises(UsageError):
        check_writable(place)


def test_a_full_disk_is_named_and_leaves_no_shard(folder, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    with WriteSession(folder, MANIFEST) as session:
        write_shard(session.target, ["a"])
        with monkeypatch.context() as patch, pytest.raises(StoreError, match="No space left on device"):
            patch.setattr("os.fsync", full)
            write_shard(session.target, ["b"])
    assert [row["id"] for row in plain_rows(folder)] == ["a"] and not list(folder.glob("_tmp/*"))
