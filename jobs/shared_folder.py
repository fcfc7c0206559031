"""Checks that every node of the cluster sees the same output folder."""

import os
import tempfile
from functools import partial

import ray

from vlmtap.deployments.nodes import on_nodes
from vlmtap.errors import UsageError
from vlmtap.store import open_location


def check_shared(output: str) -> None:
    """Raises UsageError if `output` is a local folder that some node does not share."""
    folder = open_location(output).url
    nodes = [node for node in ray.nodes() if node["Alive"]]
    if "://" in folder or len(nodes) < 2:
        return
    with tempfile.NamedTemporaryFile(dir=folder, prefix="_probe-") as probe:
        answers = on_nodes(partial(os.path.exists, probe.name), [node["NodeID"] for node in nodes])
    for node, seen in zip(nodes, answers, strict=True):
        if not seen:
            raise UsageError(
                f"node {node['NodeManagerAddress']} does not share the folder {folder}; "
                "write to s3:// or to a file system that every node mounts"
            )
