"""The feeder and the shard writer together, joined by a plain call instead of Serve."""

import asyncio
from functools import partial
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from ray.exceptions import ActorDiedError
from ray.serve.exceptions import BackPressureError

import vlmtap
from tests.jobs.mock_engine import INFO, MockEngine
from vlmtap.actors import feeder
from vlmtap.actors.feeder import Feeder, Outcome
from vlmtap.batch import EngineCrashError, ShardBatch
from vlmtap.deployments.shards import write_shard
from vlmtap.jobs.feeding import Tally
from vlmtap.record import Failure
from vlmtap.request import Request
from vlmtap.store import Manifest, WriteSession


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


def feed(engine, target, ids, alone=False, mishaps=()):
    """`mishaps` are raised by the first calls, after the engine has done the work."""
    mishaps = list(mishaps)

    def answer(batch, timeout_s):
        receipt = asyncio.run(write_shard(engine, batch))
        if mishaps:
            raise mishaps.pop(0)
        return receipt

    method = SimpleNamespace(remote=lambda batch: SimpleNamespace(result=partial(answer, batch)))
    handle = SimpleNamespace(write_shard=method)
    actor = Feeder(lambda: handle, target, lambda rows: (requests(rows["id"].to_pylist()), []), alone)
    return actor.feed(pa.table({"id": ids}))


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
    assert feed(MockEngine(), target, ["a"], alone=True, mishaps=[ActorDiedError()]) == Outcome(stored=1)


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
    tally = Tally(skipped, max_failed_share=0.5)
    tally.add(Outcome(stored, failed, Failure("a.jpg", "read", "no such file")))
    if stops:
        with pytest.raises(
            vlmtap.VlmtapError, match=r"101 of 200 rows failed, such as 'a\.jpg': no such file"
        ):
            tally.check_share(pending)
    else:
        tally.check_share(pending)
