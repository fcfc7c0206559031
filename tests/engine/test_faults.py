"""Whatever dies during a job, it ends with the rows of an undisturbed one. Real engines, and SeaweedFS."""

import io
import os
import signal
import sys
import time
from contextlib import contextmanager, suppress

import duckdb
import PIL.Image
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import torch

import vlmtap
from tests import seaweed
from tests.engine.harness import TOLERANCE
from tests.engine.processes import shared_memory
from tests.tiny import build, picture
from vlmtap.deployments.cluster import connect

pytestmark = [pytest.mark.engine, pytest.mark.full, pytest.mark.timeout(1800)]

IMAGES = 400
TITLES = {
    "rank": "VLLM::Worker",
    "core": "VLLM::EngineCore",
    "replica": "ray::ServeReplica",
    "data worker": "ray::MapWorker",
    "preparer": "vlmtap::Preparer",
}
# `ray start` refuses to add a node to a cluster that listens on loopback.
WORKER_NODE = """
import signal, sys
from ray._private import node, parameter
sizes = {"num_cpus": 2, "object_store_memory": 1 << 29}
ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
worker = node.Node(parameter.RayParams(gcs_address=sys.argv[1], **sizes, **ports), head=False)
signal.pause()
"""


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with seaweed.seaweed(tmp_path_factory.mktemp("s3") / "data") as server, connect(new=True):
        yield server


@pytest.fixture(scope="module")
def start(s3, tmp_path_factory):
    """Starts `vlmtap extract` on a cluster that outlives it, as a dead job's replicas then do."""
    folder = tmp_path_factory.mktemp("faults")
    model, corpus = build("llava", folder / "model", layers=2), folder / "corpus"
    corpus.mkdir()
    for n in range(IMAGES):
        PIL.Image.fromarray(picture(40, 30, n)).save(corpus / f"{n}.png")
    (corpus / "broken.png").write_bytes(b"<html>")
    drivers = []

    def start(name, *flags, batches=("--batch-size", "8"), taps=("final", "layer.0.mlp_act:image/sample4")):
        command = [sys.executable, "-m", "vlmtap", "extract", corpus, f"s3://{seaweed.BUCKET}/{name}"]
        command += ["--model", model]
        command += [*(f"--tap={tap}" for tap in taps), *batches, *flags]
        drivers.append(psutil.Popen(command, env=os.environ | {"RAY_ADDRESS": cluster_address()}))
        return drivers[-1]

    yield start
    for driver in drivers:
        with suppress(psutil.NoSuchProcess):
            driver.kill()


@pytest.fixture(scope="module")
def undisturbed(start):
    assert start("undisturbed").wait() == 3
    return {record.id: record.features for record in vlmtap.open(f"s3://{seaweed.BUCKET}/undisturbed")}


def cluster_address():
    return ray.get_runtime_context().gcs_address


def running(role, under=None):
    found = []
    for process in (under or psutil.Process()).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if " ".join(process.cmdline()).startswith(TITLES[role]):
                found.append(process)
    return found


def wait_for_progress(name, driver, shards=5):
    """Five are more than can have been under way at the last fault."""
    s3 = seaweed.client()
    target = len(seaweed.shard_keys(s3, name)) + shards
    while len(seaweed.shard_keys(s3, name)) < target:
        assert driver.poll() is None, "the job ended before the next fault"
        time.sleep(0.2)


def assert_gone(processes):
    for _ in range(60):
        alive = []
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                alive += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
        if not alive:
            return
        time.sleep(1)
    pytest.fail(f"orphans: {alive}")


def assert_complete(name, undisturbed):
    store, s3 = vlmtap.open(f"s3://{seaweed.BUCKET}/{name}"), seaweed.client()
    features = {record.id: record.features for record in store}
    torch.testing.assert_close(features, undisturbed, atol=TOLERANCE, rtol=0)
    assert [failure.id for failure in store.errors()] == ["broken.png"]

    files = [
        s3.get_object(Bucket=seaweed.BUCKET, Key=key)["Body"].read() for key in seaweed.shard_keys(s3, name)
    ]
    plain = duckdb.from_arrow(pa.concat_tables(pq.read_table(io.BytesIO(file)) for file in files))
    assert plain.aggregate("count(*), count(DISTINCT id)").fetchall() == [(IMAGES, IMAGES)]
    assert not s3.list_multipart_uploads(Bucket=seaweed.BUCKET).get("Uploads")


@pytest.mark.parametrize(
    ("victims", "ranks"),
    [
        pytest.param(["preparer", "core", "data worker"], 1, id="short"),
        pytest.param(["preparer", "rank", "core", "replica", "data worker"], 2, id="long"),
    ],
)
def test_kills_and_an_s3_outage(victims, ranks, s3, start, undisturbed):
    job = (name := f"faults-{ranks}", "--tensor-parallel", str(ranks))
    driver = start(*job)
    for victim in victims:
        wait_for_progress(name, driver)
        engine = running("core") + running("rank")
        assert len(engine) == (1 if ranks == 1 else 1 + ranks)
        files = shared_memory(engine)
        running(victim)[-1].kill()
        if victim not in ("preparer", "data worker"):
            assert_gone(engine)
            assert not list(filter(os.path.exists, files))

    wait_for_progress(name, driver)
    s3.send_signal(signal.SIGSTOP)
    time.sleep(30)  # Longer than a lease lasts.
    s3.send_signal(signal.SIGCONT)

    wait_for_progress(name, driver)
    engine = running("core") + running("rank")
    driver.kill()
    assert len(vlmtap.open(f"s3://{seaweed.BUCKET}/{name}")) < IMAGES
    assert start(*job, batches=()).wait() == 3  # in shards as large as they come
    assert_complete(name, undisturbed)
    assert_gone(engine + running("core") + running("rank"))


def test_adding_a_tap_goes_on_after_a_kill(start, undisturbed):
    assert start("added", taps=["final"], batches=()).wait() == 3
    job, taps = ("added", "--add-taps"), ["layer.0.mlp_act:image/sample4"]
    driver, s3 = start(*job, taps=taps), seaweed.client()
    while s3.list_objects_v2(Bucket=seaweed.BUCKET, Prefix="added/")["KeyCount"] < 15:
        assert driver.poll() is None
        time.sleep(0.2)
    driver.kill()
    assert any(len(record.features) < 2 for record in vlmtap.open(f"s3://{seaweed.BUCKET}/added"))
    assert start(*job, taps=taps).wait() == 0
    assert_complete("added", undisturbed)


@contextmanager
def worker_node():
    node = psutil.Popen([sys.executable, "-c", WORKER_NODE, cluster_address()])
    try:
        while sum(entry["Alive"] for entry in ray.nodes()) < 2:
            assert node.poll() is None
            time.sleep(0.5)
        yield node
    finally:
        for process in [node, *node.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def test_losing_one_of_two_nodes(start, undisturbed):
    with worker_node() as node:
        driver = start("nodes", "--replicas", "2")
        wait_for_progress("nodes", driver, shards=10)
        assert (len(running("core")), len(running("core", under=node))) == (2, 1)
    assert len(vlmtap.open(f"s3://{seaweed.BUCKET}/nodes")) < IMAGES
    assert driver.wait() == 3
    assert_complete("nodes", undisturbed)
