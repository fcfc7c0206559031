"""The engine's placement on a three-node Ray cluster with logical GPUs, with probes for engines."""

import os
import tempfile
from pathlib import Path

import pytest
import ray
from ray import serve
from ray._private import node, ray_constants
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tests.deployments.fakes import fake_plan
from vlmtap.deployments import app, nodes
from vlmtap.errors import UsageError, VlmtapError
from vlmtap.types.settings import ModelSettings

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
def serving(workers):
    serve.start(proxy_location="Disabled")
    yield
    serve.shutdown()


@pytest.fixture
def use_engine(serving, monkeypatch):
    yield lambda probe: monkeypatch.setattr(app, "EngineReplica", probe)
    serve.delete("probe")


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
    replicas = placed(gpu=True, ranks=2, replicas=2, max_replicas=3)
    assert sorted(replicas) == [(worker, ["0", "1"], []) for worker in sorted(workers)]


def test_a_replica_that_spans_nodes_leaves_every_gpu_to_its_ranks(placed, workers):
    ((home, gpus, ranks),) = placed(gpu=True, ranks=4)
    assert (home, gpus) == (ranks[0][0], [])
    assert sorted(ranks) == [(worker, [gpu]) for worker in sorted(workers) for gpu in "01"]


def test_the_workers_gpus_count_though_the_head_has_none(workers):
    assert nodes.cluster_has_gpus()


@pytest.mark.parametrize("capable", [1, 2])
def test_the_least_capable_worker_chooses_the_dtype(workers, monkeypatch, capable):
    able = sorted(workers)[:capable]
    monkeypatch.setattr(
        "vlmtap.actors.planning.hardware.runs_bfloat16",
        lambda gpu: ray.get_runtime_context().get_node_id() in able,
    )
    assert nodes.cluster_runs_bfloat16(ModelSettings(model="m"), gpu=False) == (capable == 2)


def test_each_node_of_a_replica_s_ranks_readies_its_own_checkpoint(use_engine, workers, tmp_path):
    class Checkpoint:
        def materialise(self):
            (tmp_path / ray.get_runtime_context().get_node_id()).touch()

    class Spanning:
        def __init__(self, plan, spans_nodes):
            nodes.materialise_for_ranks(Checkpoint())

    use_engine(Spanning)
    app.deploy(app.build_engine(fake_plan(gpu=True, ranks=4)), "probe")
    assert {path.name for path in tmp_path.iterdir()} == workers


def test_a_node_s_refusal_keeps_its_class(workers):
    def refuse():
        raise UsageError("config.json changed")

    with pytest.raises(UsageError, match=r"^config.json changed$"):
        nodes.on_nodes(refuse, workers)


def test_a_failed_start_gives_its_cause(use_engine):
    class Broken:
        def __init__(self, plan, spans_nodes):
            raise MemoryError("the weights do not fit")

    use_engine(Broken)
    with pytest.raises(VlmtapError, match=r"^the engine did not start: the weights do not fit$"):
        app.deploy(app.build_engine(fake_plan()), "probe")
