"""Runs checks and preparations on the cluster's nodes, whose hardware may differ from the driver's."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import ray
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from vlmtap.deployments.placement import cluster_nodes
from vlmtap.errors import VlmtapError
from vlmtap.types.settings import ModelSettings

if TYPE_CHECKING:
    from vlmtap.actors.checkpoints import Checkpoint

_Answer = TypeVar("_Answer")


def on_nodes(ask: Callable[[], _Answer], node_ids: Iterable[str]) -> list[_Answer]:
    # A worker of its own, so that what it imports or opens on a GPU goes with it.
    task = ray.remote(num_cpus=0, max_calls=1)(_call)
    places = [NodeAffinitySchedulingStrategy(node, soft=False) for node in node_ids]
    try:
        return ray.get([task.options(scheduling_strategy=place).remote(ask) for place in places])
    except RayTaskError as error:
        if isinstance(error.cause, VlmtapError):
            raise error.cause from None
        raise


def cluster_has_gpus() -> bool:
    return any(node.gpus for node in cluster_nodes())


def cluster_runs_bfloat16(settings: ModelSettings, gpu: bool) -> bool:
    """Whether every node that could hold an engine supports bfloat16. Only `dtype=auto` asks them."""
    from vlmtap.actors.planning.hardware import runs_bfloat16  # imports torch

    if settings.dtype != "auto":
        return True
    hosts = [node.id for node in cluster_nodes() if (node.gpus if gpu else node.cpus)]
    if hosts == [ray.get_runtime_context().get_node_id()] and not gpu:
        return runs_bfloat16(gpu)  # spares a worker's import of torch
    return all(on_nodes(partial(runs_bfloat16, gpu), hosts))


def materialise_for_ranks(checkpoint: "Checkpoint") -> None:
    """Has each node of the replica's placement group convert and check its own copy of the weights."""
    table = ray.util.placement_group_table(ray.util.get_current_placement_group())
    on_nodes(checkpoint.materialise, set(table["bundles_to_node_id"].values()))


def _call(ask: Callable[[], _Answer]) -> _Answer:
    return ask()
