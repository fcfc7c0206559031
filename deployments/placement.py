"""Where an engine's replicas run, as Serve options."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ray

from vlmtap.errors import UsageError

if TYPE_CHECKING:
    from vlmtap.actors.planning.plan import EnginePlan

_SERVE_MAX_REPLICAS_PER_NODE = 100


@dataclass(frozen=True)
class Node:
    id: str
    cpus: float
    gpus: int


@dataclass(frozen=True)
class Placement:
    options: dict[str, Any]
    """Arguments of `serve.deployment`."""
    spans_nodes: bool = False
    """The ranks are Ray actors in the replica's placement group, not its child processes."""


def cluster_nodes() -> list[Node]:
    return [
        Node(node["NodeID"], node["Resources"].get("CPU", 0), int(node["Resources"].get("GPU", 0)))
        for node in ray.nodes()
        if node["Alive"]
    ]


def place(plan: "EnginePlan", nodes: Sequence[Node]) -> Placement:
    """Places the replicas. They reserve no CPU, which would starve their feeders on a small machine."""
    if plan.gpu:
        return _on_gpus(plan.ranks, plan.settings.replicas, nodes)
    return _on_cpus(plan.settings.max_replicas or plan.settings.replicas, nodes)


def _on_cpus(replicas: int, nodes: Sequence[Node]) -> Placement:
    reserved = [node.id for node in nodes if not node.cpus]
    workers = len(nodes) - len(reserved)
    if not workers:
        raise UsageError("no node of the Ray cluster offers a CPU; add a worker node")
    actor: dict[str, Any] = {"num_cpus": 0}
    if reserved:
        # A head node started with no CPUs is meant to run no work, yet it fits an actor that asks for none.
        actor["label_selector"] = {"ray.io/node-id": f"!in({','.join(reserved)})"}
    per_node = min(math.ceil(replicas / workers), _SERVE_MAX_REPLICAS_PER_NODE)
    return Placement({"ray_actor_options": actor, "max_replicas_per_node": per_node})


def _on_gpus(ranks: int, replicas: int, nodes: Sequence[Node]) -> Placement:
    total = sum(node.gpus for node in nodes)
    if ranks * replicas > total:
        raise UsageError(
            f"{replicas} x {ranks} GPUs are needed (replicas x ranks), and the Ray cluster has {total}; "
            "lower replicas, tensor_parallel or pipeline_parallel, or add nodes"
        )
    if sum(node.gpus // ranks for node in nodes) >= replicas:
        return Placement({"ray_actor_options": {"num_cpus": 0, "num_gpus": ranks}})
    # vLLM's Ray executor takes one GPU from each bundle. The replica lives in the first and holds none.
    options = {
        "ray_actor_options": {"num_cpus": 0},
        "placement_group_bundles": [{"GPU": 1} for _ in range(ranks)],
        "placement_group_strategy": "PACK",
    }
    return Placement(options, spans_nodes=True)
