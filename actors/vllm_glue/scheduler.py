"""vLLM's scheduler, held to what exact rows need of the prefix cache and of sampling."""

from collections.abc import Sequence
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.request_queue import SchedulingPolicy
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import FinishReason
from vllm.v1.request import RequestStatus

from vlmtap.actors.protocol import Span
from vlmtap.actors.vllm_glue import clean_blocks
from vlmtap.actors.vllm_glue.tickets import NAN_LOGITS, read_order


class CappedScheduler:
    def __new__(cls, vllm_config: Any, **kwargs: Any) -> Any:
        clean_blocks.install()
        # Whether scheduling is async is known only once vLLM has resolved its config.
        kind = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
        scheduler = kind(vllm_config=vllm_config, **kwargs)
        _cap_hits(scheduler.kv_cache_manager)
        _keep_spans_whole(scheduler)
        _end_at_nan_logits(scheduler)
        # The waiting queues stay ordered by priority. Preempting by priority could take back a chunk that
        # is already scheduled, and leave its blocks in the prefix cache although they were never written.
        scheduler.policy = SchedulingPolicy.FCFS
        return scheduler


def _cap_hits(manager: Any) -> None:
    """A request's prefix-cache hit ends before the first row that it wants, and not inside a two-way span."""
    look_up, find_longest = manager.get_computed_blocks, manager.coordinator.find_longest_cache_hit
    cap: int | None = None
    spans: Sequence[Span] = ()

    def look_up_capped(request: Any) -> Any:
        nonlocal cap, spans
        order = read_order(request.sampling_params)
        cap, spans = (order.first_token, order.two_way) if order else (None, ())
        if order and order.afresh:
            suspects = look_up(request)[0].get_block_ids()
            manager.evict_blocks({block for group in suspects for block in group})
            cap = 0
        return look_up(request)

    def find_longest_capped(block_hashes: Any, longest: int) -> Any:
        found = find_longest(block_hashes, longest if cap is None else min(longest, cap))
        while (whole := _last_cut(found[1], spans)) < found[1]:
            found = find_longest(block_hashes, whole)
        return found

    manager.get_computed_blocks = look_up_capped
    manager.coordinator.find_longest_cache_hit = find_longest_capped


def _keep_spans_whole(scheduler: Any) -> None:
    """vLLM's `disable_chunked_mm_input` still cuts an image at which a chunk starts."""
    schedule = scheduler._try_schedule_encoder_inputs

    def schedule_whole(request: Any, computed: int, new: int, *args: Any, **kwargs: Any) -> Any:
        if computed < request.num_prompt_tokens and (order := read_order(request.sampling_params)):
            new = _last_cut(computed + new, order.two_way) - computed
        return schedule(request, computed, new, *args, **kwargs)

    scheduler._try_schedule_encoder_inputs = schedule_whole


def _last_cut(position: int, spans: Sequence[Span]) -> int:
    return next((start for start, stop in spans if start < position < stop), position)


def _end_at_nan_logits(scheduler: Any) -> None:
    """vLLM would draw some token from them, and go on."""
    update = scheduler.update_from_output

    def update_and_end(step: Any, result: Any) -> Any:
        clients = update(step, result)
        for client in clients.values():
            for output in client.outputs:
                if output.num_nans_in_logits:
                    scheduler.finish_requests(output.request_id, RequestStatus.FINISHED_ERROR)
                    output.new_token_ids, output.stop_reason = [], NAN_LOGITS
                    output.finish_reason = FinishReason.ERROR
        return clients

    scheduler.update_from_output = update_and_end
