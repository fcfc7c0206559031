"""The real applications on a three-node Ray cluster with logical GPUs, with probes for engines."""

import asyncio
import os
import socket
import tempfile
import time
from pathlib import Path

import httpx
import pytest
import ray
import torch
from ray import serve
from ray._private import node, ray_constants
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tests.service.fakes import fake_plan, png, record_for
from vlmtap.client import Client
from vlmtap.deployments import app
from vlmtap.deployments.placement import cluster_has_gpus
from vlmtap.deployments.service_settings import ServiceSettings
from vlmtap.errors import TooLargeError, UnavailableError, VlmtapError
from vlmtap.request import Request

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def workers():
    """The ids of two nodes with two GPUs each. The head offers nothing."""
    with (
        pytest.MonkeyPatch.context() as patch,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
    ):
        # Both of these keep the head from asking cloud metadata services who they are.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        patch.setattr(node.Node, "start_api_server", lambda *_, **__: None)
        patch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
        patch.setenv("HOME", home)
        patch.setenv("RAY_TMPDIR", home)
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=0, include_dashboard=False)
            ids = {cluster.add_node(num_cpus=1, num_gpus=2).node_id for _ in range(2)}
            ray.init(address=cluster.address)
            yield ids
        finally:
            ray.shutdown()
            cluster.shutdown()


@pytest.fixture(scope="module")
def url(workers):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
    yield f"http://127.0.0.1:{port}"
    serve.shutdown()


@pytest.fixture
def use_engine(url, monkeypatch):
    yield lambda probe: monkeypatch.setattr(app, "EngineReplica", probe)
    serve.delete("probe")


def wait_until(condition):
    while not condition():
        time.sleep(0.1)


@pytest.fixture
def placed(use_engine, tmp_path):
    """Deploys a plan. Returns each replica's node and GPUs, and those of each rank that it started."""

    def here():
        return ray.get_runtime_context().get_node_id(), sorted(map(str, ray.get_gpu_ids()))

    # Local, so that it travels by value and its replicas do not import torch.
    class Probe:
        def __init__(self, plan, spans_nodes):
            ranks = []
            for bundle in range(plan.ranks if spans_nodes else 0):
                strategy = PlacementGroupSchedulingStrategy(ray.util.get_current_placement_group(), bundle)
                ranks.append(ray.remote(num_cpus=0, num_gpus=1, scheduling_strategy=strategy)(here).remote())
            (tmp_path / str(os.getpid())).write_bytes(ray.cloudpickle.dumps((*here(), ray.get(ranks))))

    def deploy(**plan):
        use_engine(Probe)
        app.deploy(app.build_engine(fake_plan(**plan)), "probe")
        return [ray.cloudpickle.loads(path.read_bytes()) for path in tmp_path.iterdir()]

    return deploy


def test_cpu_replicas_spread_over_the_workers(placed, workers):
    assert sorted(placed(replicas=2, max_replicas=2)) == [(worker, [], []) for worker in sorted(workers)]


def test_a_replica_that_fits_a_node_holds_its_gpus(placed, workers):
    assert cluster_has_gpus()
    replicas = placed(gpu=True, ranks=2, replicas=2, max_replicas=3)
    assert sorted(replicas) == [(worker, ["0", "1"], []) for worker in sorted(workers)]


def test_a_replica_that_spans_nodes_leaves_every_gpu_to_its_ranks(placed, workers):
    ((home, gpus, ranks),) = placed(gpu=True, ranks=4)
    assert (home, gpus) == (ranks[0][0], [])
    assert sorted(ranks) == [(worker, [gpu]) for worker in sorted(workers) for gpu in "01"]


def test_a_failed_start_gives_its_cause(use_engine):
    class Broken:
        def __init__(self, plan, spans_nodes):
            raise MemoryError("the weights do not fit")

    use_engine(Broken)
    with pytest.raises(VlmtapError, match=r"^the engine did not start: the weights do not fit$"):
        app.deploy(app.build_engine(fake_plan()), "probe")


def test_records_errors_and_hang_ups_cross_the_proxy_and_the_handle(use_engine, url, tmp_path):
    class Probe:
        def __init__(self, plan, spans_nodes):
            if (tmp_path / "died").exists():
                raise RuntimeError("it stays dead")

        async def extract(self, request, limits):
            if request.id == "large":
                raise TooLargeError(f"more than {limits.max_tokens} tokens")
            if request.id == "die":
                (tmp_path / "died").touch()
                os._exit(1)
            if request.id == "slow":
                (tmp_path / "waiting").touch()
                try:
                    await asyncio.Event().wait()
                finally:
                    (tmp_path / "cancelled").touch()
            return record_for(request)

    use_engine(Probe)
    app.deploy(app.build_service(fake_plan(), ServiceSettings(max_requests=1)), "probe", "/")
    client = Client(url, retry_for=0)
    expected = record_for(Request("a", "", taps=("final:all",)))
    assert torch.equal(
        client.extract(png(), taps="final:all").features["final_all"], expected.features["final_all"]
    )
    with pytest.raises(TooLargeError, match=r"^more than 100 tokens$"):
        client.extract(id="large")

    with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as leaving:
        leaving.sendall(b'POST /v1/features HTTP/1.1\r\nHost: a\r\nContent-Length: 13\r\n\r\n{"id":"slow"}')
        wait_until((tmp_path / "waiting").exists)
        with pytest.raises(UnavailableError, match="max_requests"):
            client.extract()
        assert httpx.get(f"{url}/healthz", timeout=60).status_code == 200
    wait_until((tmp_path / "cancelled").exists)

    with pytest.raises(UnavailableError, match="engine stopped"):
        client.extract(id="die")
    wait_until(lambda: httpx.get(f"{url}/healthz", timeout=60).status_code == 503)
