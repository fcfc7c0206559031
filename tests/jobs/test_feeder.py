"""The feeder and the shard writer together, joined by a plain call instead of Serve."""

import asyncio
import io
import subprocess
import sys
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from ray.exceptions import ActorDiedError, NodeDiedError, OutOfMemoryError
from ray.serve.exceptions import BackPressureError

import vlmtap
from tests.jobs.mock_engine import INFO, MockEngine
from vlmtap.deployments import shard_writing
from vlmtap.deployments.batch import Activity, EngineCrashError, ShardBatch
from vlmtap.deployments.shard_writing import write_shard
from vlmtap.jobs import feeder
from vlmtap.jobs.feeder import STOP, BatchOutcome, Feeder
from vlmtap.jobs.pipeline import JobCounts
from vlmtap.jobs.progress import Progress
from vlmtap.jobs.summary import progress_bar
from vlmtap.store import Manifest, WriteSession
from vlmtap.types.record import Failure
from vlmtap.types.request import Request


@pytest.fixture
def target(tmp_path, monkeypatch):
    monkeypatch.setattr(
        feeder, "time", SimpleNamespace(monotonic=feeder.time.monotonic, sleep=lambda _: None)
    )
    columns = tuple(bound.column for bound in INFO.catalog.bind(["final"]))
    with WriteSession(tmp_path, Manifest({}, columns)) as session:
        yield session.target


def requests(ids):
    return tuple(Request(name, "", (np.zeros((2, 2, 3), np.uint8),)) for name in ids)


class Notes(dict):
    put, delete = dict.__setitem__, dict.__delitem__


class Killed(BaseException):
    """Stands for the death of the feeder's process."""


def load(rows):
    ids = rows["id"].to_pylist()
    if any(name.startswith("deadly:") for name in ids):
        raise Killed
    return requests(ids), []


def feed(engine, target, ids, alone=False, mishaps=(), cluster_state=None):
    """`mishaps` are raised by the first calls, after the engine has done the work."""
    mishaps = list(mishaps)

    def answer(batch, timeout_s):
        batch_result = asyncio.run(write_shard(engine, batch))
        if mishaps:
            raise mishaps.pop(0)
        return batch_result

    method = SimpleNamespace(remote=lambda batch: SimpleNamespace(result=partial(answer, batch)))
    handle = SimpleNamespace(write_shard=method)
    cluster_state = Notes() if cluster_state is None else cluster_state
    for _ in range(20):  # Ray runs a dead feeder's call again in a new one.
        with suppress(Killed):
            return Feeder(lambda: handle, target, load, cluster_state, alone).feed(pa.table({"id": ids}))
    pytest.fail("the feeder dies without end")


def test_a_batch_runs_at_once_and_a_lost_receipt_stores_nothing_twice(target):
    engine = MockEngine()
    outcome = feed(engine, target, ["a", "bad:", "c"], mishaps=[ActorDiedError(), BackPressureError(1, 1)])
    assert (outcome.stored, outcome.failed, engine.most_admitted) == (2, 1, 3)
    assert engine.ran == ["a", "bad:", "c", "bad:", "bad:"]
    assert vlmtap.open(target.url).summary()["shards"] == 1


def test_a_crash_stores_nothing_and_frees_the_engine_s_budget(target):
    engine = MockEngine()
    with pytest.raises(EngineCrashError):
        asyncio.run(write_shard(engine, ShardBatch(target, requests(["a", "poison:", "c"]))))
    assert (len(vlmtap.open(target.url)), engine.admitted) == (0, 0)


@pytest.mark.parametrize(("limit", "value"), [("SHARD_BYTES", 1), ("SHARD_SECONDS", 0)])
def test_a_batch_is_cut_at_a_limit_and_goes_on_after_what_it_stored(target, monkeypatch, limit, value):
    monkeypatch.setattr(shard_writing, limit, value)
    engine, batch = MockEngine(), ShardBatch(target, requests(["a", "bad:", "c", "late:", "e"]))
    with pytest.raises(EngineCrashError):
        asyncio.run(write_shard(engine, batch))
    assert vlmtap.open(target.url).ids() == ["a", "c", "e"]

    engine.ran.clear()
    assert asyncio.run(write_shard(engine, batch)).stored == 4
    store = vlmtap.open(target.url)
    assert (engine.ran, store.summary()["shards"], len(store)) == (["bad:", "late:"], 4, 4)


def test_progress_counts_rows_under_way_once_and_names_the_commonest_wait():
    job_counts, activities, bar = JobCounts(0, 1), [], progress_bar(100, io.StringIO())
    progress = Progress(bar, job_counts, lambda: activities)
    progress.poll()
    assert (bar.n, bar.postfix) == (0, "waits for input")
    activities[:] = Activity(7, "the store"), Activity(5, "the store"), Activity(1, "preparers")
    progress.poll()
    assert (bar.n, bar.postfix) == (13, "waits for the store")
    job_counts.add(BatchOutcome(stored=9, failed=1))
    del activities[0]
    progress.poll()
    assert (bar.n, bar.postfix) == (16, "1 failed, waits for the store")


def test_a_feeder_loads_neither_torch_nor_transformers():
    modules = "vlmtap.jobs.feeder, vlmtap.jobs.rows, vlmtap.deployments.status"
    check = f"import sys, {modules}; assert not {{'torch', 'transformers'}} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_a_feeder_among_others_blames_no_row(target):
    outcome = feed(MockEngine(), target, ["a", "poison:"])
    assert (outcome.stored, outcome.failed, outcome.suspects["id"].to_pylist()) == (0, 0, ["a", "poison:"])
    assert vlmtap.open(target.url).errors() == []


@pytest.mark.parametrize("culprits", [[0], [6], [2, 3]])
def test_a_feeder_alone_finds_the_culprits(target, culprits):
    ids = [f"poison:{number}" if number in culprits else str(number) for number in range(7)]
    feed(MockEngine(), target, ids, alone=True)
    store = vlmtap.open(target.url)
    assert [(failure.id, failure.stage) for failure in store.errors()] == [
        (ids[n], "engine") for n in culprits
    ]
    assert store.ids() == [name for name in ids if name.isdigit()]


def test_one_crash_does_not_condemn_a_row(target):
    assert feed(MockEngine(), target, ["a"], alone=True, mishaps=[ActorDiedError()]) == BatchOutcome(stored=1)


@pytest.mark.parametrize("loss", [OutOfMemoryError("worker 1"), NodeDiedError("node 1")])
def test_a_shard_is_sent_again_however_its_replica_was_lost(target, loss):
    assert feed(MockEngine(), target, ["a"], mishaps=[loss]) == BatchOutcome(stored=1)


def test_a_row_is_blamed_for_two_kills_for_memory_but_not_for_one_told_twice(target):
    first, second = OutOfMemoryError("worker 1"), OutOfMemoryError("worker 2")
    assert feed(MockEngine(), target, ["a"], alone=True, mishaps=[first, first]) == BatchOutcome(stored=1)
    blamed = feed(MockEngine(), target, ["b"], alone=True, mishaps=[first, second]).example
    assert (blamed.id, blamed.stage) == ("b", "engine")
    assert blamed.cause.endswith("the node ran out of memory")


def test_rows_that_kill_feeders_are_found_and_no_shard_is_written_twice(target, monkeypatch):
    monkeypatch.setattr(feeder, "SHARD_INPUT_BYTES", 12 * 32)
    ids = [f"deadly:{number}" if number in (40, 45) else str(number) for number in range(50)]
    engine, cluster_state = MockEngine(), Notes()
    among_others = feed(engine, target, ids, cluster_state=cluster_state)
    assert (among_others.stored, among_others.failed, among_others.suspects["id"].to_pylist()) == (0, 0, ids)
    assert feed(engine, target, ids, alone=True, cluster_state=cluster_state).stored == 48
    assert [failure.id for failure in vlmtap.open(target.url).errors()] == ["deadly:40", "deadly:45"]
    assert engine.ran == [name for name in ids if name.isdigit()]


def test_a_feeder_that_is_killed_once_loses_nothing_and_leaves_no_note(target):
    cluster_state = Notes()
    assert feed(MockEngine(), target, ["a"], mishaps=[Killed()], cluster_state=cluster_state) == BatchOutcome(
        stored=1
    )
    assert not cluster_state


def test_a_feeder_that_always_dies_after_reading_stops_the_job(target):
    with pytest.raises(vlmtap.VlmtapError, match="a feeder dies each time it sends one shard"):
        feed(MockEngine(), target, ["bad:"], alone=True, mishaps=[Killed()] * 20)


def test_a_feeder_sends_nothing_once_told_to_stop(target):
    engine = MockEngine()
    with pytest.raises(vlmtap.UsageError, match="the model changed"):
        feed(engine, target, ["a"], cluster_state=Notes({STOP: vlmtap.UsageError("the model changed")}))
    assert engine.ran == []


def test_large_images_make_smaller_shards(target, monkeypatch):
    monkeypatch.setattr(feeder, "SHARD_INPUT_BYTES", 12 * 64)
    assert feed(MockEngine(), target, list(map(str, range(70)))).stored == 70
    assert vlmtap.open(target.url).summary()["shards"] == 2


@pytest.mark.parametrize(
    ("skipped", "stored", "failed", "pending", "stops"),
    [(0, 99, 101, 1000, True), (0, 100, 100, 1000, False), (0, 0, 199, 1000, False),
     (9000, 0, 300, 1000, False), (0, 0, 300, 300, False)],
)  # fmt: skip
def test_a_high_share_of_failures_stops_a_job_with_rows_left(skipped, stored, failed, pending, stops):
    job_counts = JobCounts(skipped, max_failed_share=0.5)
    job_counts.add(BatchOutcome(stored, failed, Failure("a.jpg", "read", "no such file")))
    if stops:
        with pytest.raises(
            vlmtap.VlmtapError, match=r"101 of 200 rows failed, such as 'a\.jpg': no such file"
        ):
            job_counts.check_share(pending)
    else:
        job_counts.check_share(pending)
