"""vLLM's scheduler, with each request's prefix-cache hit ending before the first row that it wants."""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.request_queue import SchedulingPolicy
from vllm.v1.core.sched.scheduler import Scheduler

from vlmtap.actors.engine.tickets import read_order


class CappedScheduler:
    def __new__(cls, vllm_config: Any, **kwargs: Any) -> Any:
        # Whether scheduling is async is known only once vLLM has resolved its config.
        kind = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
        scheduler = kind(vllm_config=vllm_config, **kwargs)
        _cap_hits(scheduler.kv_cache_manager)
        # The waiting queues stay ordered by priority. Preempting by priority could take back a chunk that
        # is already scheduled, and leave its blocks in the prefix cache although they were never written.
        scheduler.policy = SchedulingPolicy.FCFS
        return scheduler


def _cap_hits(manager: Any) -> None:
    look_up, find_longest = manager.get_computed_blocks, manager.coordinator.find_longest_cache_hit
    cap: int | None = None

    def look_up_capped(request: Any) -> Any:
        nonlocal cap
        order = read_order(request.sampling_params)
        cap = order.first_token if order else None
        return look_up(request)

    def find_longest_capped(block_hashes: Any, longest: int) -> Any:
        return find_longest(block_hashes, longest if cap is None else min(longest, cap))

    manager.get_computed_blocks = look_up_capped
    manager.coordinator.find_longest_cache_hit = find_longest_capped
