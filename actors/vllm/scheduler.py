"""A subclass of vLLM's scheduler that limits prefix-cache hits and chunking, so that rows stay exact."""

from collections.abc import Sequence
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.request_queue import SchedulingPolicy
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import FinishReason
from vllm.v1.request import RequestStatus

from vlmtap.actors.protocol import Span
from vlmtap.actors.vllm.internals import check_internals
from vlmtap.actors.vllm.request_metadata import NAN_LOGITS, read_capture_plan
from vlmtap.patching import set_existing


class CaptureScheduler(Scheduler):
    def __new__(cls, vllm_config: Any, **kwargs: Any) -> Any:
        # Whether scheduling is async is known only once vLLM has resolved its config.
        return super().__new__(
            _AsyncCaptureScheduler if vllm_config.scheduler_config.async_scheduling else cls
        )

    def __init__(self, vllm_config: Any, kv_cache_config: Any, **kwargs: Any) -> None:
        check_internals()
        # Attention gives the unused end of a block a weight of zero, which does not hide a NaN that an
        # earlier request left there.
        kv_cache_config.needs_kv_cache_zeroing = True
        super().__init__(vllm_config=vllm_config, kv_cache_config=kv_cache_config, **kwargs)
        # The waiting queues stay ordered by priority. Preempting by priority could take back a chunk that
        # is already scheduled, and leave its blocks in the prefix cache although they were never written.
        set_existing(self, "policy", SchedulingPolicy.FCFS)

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        """Ends a request whose logits hold NaN. vLLM would draw some token from them, and go on."""
        clients = super().update_from_output(scheduler_output, model_runner_output)
        for client in clients.values():
            for output in client.outputs:
                if output.num_nans_in_logits:
                    self.finish_requests(output.request_id, RequestStatus.FINISHED_ERROR)
                    output.new_token_ids, output.stop_reason = [], NAN_LOGITS
                    output.finish_reason = FinishReason.ERROR
        return clients

    def _get_local_prefix_cache_hit(self, request: Any, max_cache_hit_length: int | None = None) -> Any:
        """End a cache hit before the first captured row, and outside any span of bidirectional attention."""
        look_up = super()._get_local_prefix_cache_hit
        if (capture_plan := read_capture_plan(request.sampling_params)) is None:
            return look_up(request, max_cache_hit_length)
        limits = [limit for limit in (max_cache_hit_length, capture_plan.first_token) if limit is not None]
        hit = look_up(request, min(limits, default=None))
        if capture_plan.skip_prefix_cache:
            self.kv_cache_manager.evict_blocks({block for group in hit[0].get_block_ids() for block in group})
            return look_up(request, 0)
        while (whole := _last_cut(hit[1], capture_plan.two_way)) < hit[1]:
            hit = look_up(request, whole)
        return hit

    def _try_schedule_encoder_inputs(
        self, request: Any, computed: int, new: int, *args: Any, **kwargs: Any
    ) -> Any:
        """End a prefill chunk outside any span of bidirectional attention.

        vLLM's own setting for this still splits an image that starts a chunk.
        """
        if computed < request.num_prompt_tokens and (
            capture_plan := read_capture_plan(request.sampling_params)
        ):
            new = _last_cut(computed + new, capture_plan.two_way) - computed
        return super()._try_schedule_encoder_inputs(request, computed, new, *args, **kwargs)


class _AsyncCaptureScheduler(CaptureScheduler, AsyncScheduler):
    pass


def _last_cut(position: int, spans: Sequence[Span]) -> int:
    """Return `position`, or the start of the span that it would split."""
    return next((start for start, stop in spans if start < position < stop), position)
