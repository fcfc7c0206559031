"""Jobs whose engines do not start or whose feeders die, on one Ray cluster."""

from functools import partial
from types import SimpleNamespace

import pyarrow as pa
import pytest
import ray
from ray import serve
from ray.exceptions import OutOfMemoryError

import vlmtap
from tests.jobs.mock_engine import INFO, color, load_or_die, meet_fate, mock_application, png
from vlmtap.cli import main
from vlmtap.deployments.app import deploy
from vlmtap.deployments.cluster import connect
from vlmtap.errors import UsageError, VlmtapError
from vlmtap.jobs import extraction
from vlmtap.jobs.job import Job
from vlmtap.jobs.ray_data import plain_errors

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(400)]

CHANGED = UsageError("model.safetensors changed; put it back")


@pytest.fixture(scope="module")
def cluster():
    with connect(new=True):
        serve.start(proxy_location="Disabled")
        deploy(mock_application(), "mock")
        yield
        serve.shutdown()


@pytest.fixture
def starts(cluster, tmp_path, monkeypatch):
    """Takes how each start of `model="mock"` goes, the last for ever. Returns the application."""
    plan = SimpleNamespace(gpu=extraction.cluster_has_gpus(), info=INFO, ranks=1)
    plan.settings = SimpleNamespace(model="mock", replicas=0, engine_args={})
    monkeypatch.setattr(Job, "plan", lambda job, gpu: plan)
    monkeypatch.setattr(extraction, "describe_first_prompt", lambda job, plan: "")

    def script(*fates, replicas=1):
        application = mock_application(before_start=partial(meet_fate, tmp_path, fates), replicas=replicas)
        monkeypatch.setattr(extraction, "build_engine", lambda plan: application)
        return application

    yield script
    assert list(serve.status().applications) == ["mock"]


def dataset(ids):
    return ray.data.from_arrow(pa.table({"id": ids, "image": list(map(png, range(len(ids))))}))


def losing_its_replica(folder):
    return dataset(["a", f"preempt:{folder}/died"])


@pytest.mark.parametrize(
    ("fate", "kind", "cause"),
    [
        (CHANGED, UsageError, str(CHANGED)),
        (AssertionError("\nno float32:\n  use bfloat16\n"), VlmtapError, "no float32: use bfloat16"),
        pytest.param(AssertionError(), VlmtapError, "AssertionError", marks=pytest.mark.full),
        ("killed", VlmtapError, "its process died, as when memory runs out; Ray's logs may say more"),
    ],
)
def test_a_failed_start_keeps_its_class_and_its_whole_text(starts, tmp_path, fate, kind, cause):
    try:
        with pytest.raises(VlmtapError) as caught:
            deploy(starts(fate), "failing")
    finally:
        serve.delete("failing")
    assert (type(caught.value), str(caught.value)) == (kind, f"the engine did not start: {cause}")
    assert len(list(tmp_path.glob("start-*"))) == 1


@pytest.mark.full
def test_one_replica_that_cannot_start_ends_the_job(starts, tmp_path):
    starts("runs", RuntimeError("its GPU is taken"), replicas=2)
    with pytest.raises(VlmtapError, match=r"^the engine did not start: its GPU is taken$"):
        vlmtap.extract(dataset(["a"]), tmp_path / "out", model="mock")


def test_a_restart_into_a_changed_model_exits_2(starts, tmp_path, capsys):
    starts("runs", CHANGED)
    (tmp_path / "a.png").write_bytes(png(0))
    (tmp_path / "rows.csv").write_text(f"id,image\npreempt:{tmp_path}/died,a.png\n")
    assert main(["extract", str(tmp_path / "rows.csv"), str(tmp_path / "out"), "--model", "mock"]) == 2
    assert capsys.readouterr().err == f"vlmtap: the engine did not start: {CHANGED}\n"


@pytest.mark.full
def test_a_restart_may_fail_once(starts, tmp_path, caplog):
    starts("runs", RuntimeError("its GPU is not free yet"), "runs")
    summary = vlmtap.extract(losing_its_replica(tmp_path), tmp_path / "out", model="mock")
    assert (summary.stored, summary.failed) == (2, 0)
    assert "Trying again, because the engine did not start: its GPU is not free yet" in caplog.messages


@pytest.mark.full
@pytest.mark.parametrize(("fate", "cause"), [(RuntimeError("no GPU"), "no GPU"), ("killed", "its process")])
def test_restarts_that_keep_failing_end_the_job(starts, tmp_path, fate, cause):
    starts("runs", fate)
    with pytest.raises(VlmtapError, match=f"^the engine did not start: {cause}"):
        vlmtap.extract(losing_its_replica(tmp_path), tmp_path / "out", model="mock")


@pytest.mark.full
def test_a_service_that_cannot_restart_ends_its_jobs(starts, tmp_path):
    deploy(starts("runs", CHANGED), "failing")
    try:
        for _ in ("while it runs", "before it starts"):
            with pytest.raises(UsageError, match=f"^the engine did not start: {CHANGED}$"):
                vlmtap.extract(losing_its_replica(tmp_path), tmp_path / "out", service="failing")
    finally:
        serve.delete("failing")


def test_only_the_row_that_kills_its_feeder_is_blamed(cluster, tmp_path, monkeypatch):
    loader = Job.loader
    monkeypatch.setattr(Job, "loader", lambda job: partial(load_or_die, loader(job)))
    ids = [f"{number:02}" for number in range(12)]
    ids[4], ids[10] = "deadly:", f"unlucky:{tmp_path}/died"
    summary = vlmtap.extract(dataset(ids), tmp_path / "out", service="mock", batch_size=3)
    assert (summary.stored, summary.failed, (tmp_path / "died").exists()) == (11, 1, True)
    store = vlmtap.open(str(tmp_path / "out"))
    ((name, stage, cause),) = [(failure.id, failure.stage, failure.cause) for failure in store.errors()]
    assert (name, stage) == ("deadly:", "decode")
    assert cause.startswith("the feeder died each time it read this row")
    assert {record.id: record.features["final_last"].tolist() for record in store} == {
        name: color(number) for number, name in enumerate(ids) if name != "deadly:"
    }


def test_a_worker_killed_for_memory_gives_one_line():
    with pytest.raises(VlmtapError, match=r"^Ray killed .* ran out of memory; [^\n]*$"), plain_errors():
        raise OutOfMemoryError("Task was killed\ndue to the node running low on memory")
