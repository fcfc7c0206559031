"""How many replicas run, and how many calls each takes. Serve's controller imports this."""

import math
from typing import Any

from ray.serve.config import AutoscalingContext

from vlmtap.deployments.batch import CALLS_PER_REPLICA
from vlmtap.types.settings import EngineSettings

_SHARD_CALLS = 4 * CALLS_PER_REPLICA
"""Extra calls that a service's replica accepts, so that four jobs cannot keep HTTP requests out."""


def scaling(settings: EngineSettings, http_batch: int | None) -> dict[str, Any]:
    """Returns Serve's scaling options. `http_batch` is the engine's batch size, or None for a job.

    Serve counts calls and not rows, and one call of a job is enough to fill a replica.
    """
    goal: dict[str, Any]
    if http_batch is None:
        calls = CALLS_PER_REPLICA  # Further calls wait with their feeder, where a new replica can get them.
        goal = {"policy": {"policy_function": while_batches_wait}, "upscale_delay_s": 5}
    else:
        # Twice a batch, so that the next requests are already prepared when a step ends.
        calls, goal = 2 * http_batch + _SHARD_CALLS, {"target_ongoing_requests": http_batch}
    fewest, most = settings.replicas, settings.max_replicas
    if most in (None, fewest):
        return {"max_ongoing_requests": calls, "num_replicas": fewest}
    bounds = {"min_replicas": fewest, "max_replicas": most}
    return {"max_ongoing_requests": calls, "autoscaling_config": bounds | goal}


def while_batches_wait(now: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """An autoscaling policy that adds replicas for the batches that are queued.

    Serve's own policy also uses the number of running calls, which it undercounts with several feeders.
    """
    wanted = len(now.running_replicas) + math.ceil(now.total_queued_requests / CALLS_PER_REPLICA)
    return max(wanted, now.target_num_replicas), {}
