"""A folder can be a job's output only if every node sees the same one."""

import os
import tempfile

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from vlmtap.errors import UsageError


def check_shared(folder: str) -> None:
    nodes = [node for node in ray.nodes() if node["Alive"]]
    if len(nodes) < 2:
        return
    sees = ray.remote(num_cpus=0)(_sees)
    with tempfile.NamedTemporaryFile(dir=folder, prefix="_probe-") as probe:
        places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
        answers = ray.get([sees.options(scheduling_strategy=place).remote(probe.name) for place in places])
    for node, seen in zip(nodes, answers, strict=True):
        if not seen:
            raise UsageError(
                f"node {node['NodeManagerAddress']} does not share the folder {folder}; "
                "write to s3:// or to a file system that every node mounts"
            )


def _sees(path: str) -> bool:
    return os.path.exists(path)
