"""The worker extension: vLLM's worker, with capture installed as the model loads."""

import os
import threading
import time
from collections import Counter
from typing import Any

import psutil
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.platforms import current_platform

from vlmtap.actors.capture.channel import Sender
from vlmtap.actors.capture.ledger import Segment
from vlmtap.actors.capture.recorder import Recorder
from vlmtap.actors.engine import hooks, probes
from vlmtap.actors.engine.runners import StepLayout, watch_steps
from vlmtap.actors.engine.tickets import KEY, RankSettings, read_order
from vlmtap.actors.families import Family, VisionFamily, find_family
from vlmtap.actors.points import is_llama_like

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker


class CaptureWorker(Worker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._settings = RankSettings(**self.vllm_config.additional_config[KEY])
        self._keys: dict[str, int] = {}
        self._counts: Counter[str] = Counter()
        if self._settings.owner_pid is not None:
            threading.Thread(target=_exit_after, args=(self._settings.owner_pid,), daemon=True).start()

    def load_model(self, **kwargs: Any) -> None:
        family = find_family(self.model_config.hf_config)
        with family.loading(self._settings.vision_blocks):
            super().load_model(**kwargs)
        self._install(self.model_runner.get_model(), family)
        watch_steps(self.model_runner, self.use_v2_model_runner, self._announce)
        self._allocate_stage_input()

    def execute_model(self, scheduler_output: Any) -> Any:
        for request_id in scheduler_output.finished_req_ids & self._keys.keys():
            self._recorder.ledger.close(self._keys.pop(request_id))
        for request in scheduler_output.scheduled_new_reqs:
            if order := read_order(request.sampling_params):
                self._keys[request.req_id] = order.key
                self._recorder.ledger.open(order)
        self._counts["preemptions"] += len(scheduler_output.preempted_req_ids or ())
        with self._recorder.step():
            return super().execute_model(scheduler_output)

    def capture_stats(self) -> dict[str, int]:
        held = len(self._keys) + len(self._recorder.ledger) + len(self._sender)
        overlapped = self.scheduler_config.async_scheduling
        return {
            **self._counts,
            "held": held,
            "v2_runner": self.use_v2_model_runner,
            "async_scheduling": overlapped,
        }

    def _install(self, model: Any, family: Family) -> None:
        rank, known = get_tensor_model_parallel_rank(), is_llama_like(family.text_config)
        decoder = probes.find_decoder(model, family.text_config.num_hidden_layers)
        found = list(probes.decoder_probes(decoder, rank, inside_blocks=known))
        shards = {}
        if isinstance(family, VisionFamily) and rank == 0 and get_pp_group().is_first_rank:
            found += probes.tower_probes(model, family)
            shards["image_embeds"] = 0
        shards |= {probe.point: probe.shard for probe in found if probe.shard is not None}

        self._sender = Sender(self._settings.address, self._settings.secret)
        self._recorder = Recorder(shards, self._sender.send)
        for probe in found:
            if probe.point in shards:
                hooks.attach(probe, self._recorder)
        if isinstance(family, VisionFamily):
            hooks.wrap_encoder(model, family, self._recorder)
        if not known:
            hooks.guard_residual_stream(decoder, self._recorder)

    def _announce(self, step: StepLayout) -> None:
        segments = [
            Segment(
                self._keys.get(request_id, -1), start, int(step.computed[n]), int(step.starts[n + 1]) - start
            )
            for n, request_id in enumerate(step.request_ids)
            for start in [int(step.starts[n])]
        ]
        self._counts["steps"] += 1
        self._counts["shared_steps"] += len(segments) > 1
        self._recorder.expect("tokens", segments)

    def _allocate_stage_input(self) -> None:
        # V1 allocates this in its warm-up, which the CPU worker skips in eager mode.
        runner = self.model_runner
        if not get_pp_group().is_first_rank and runner.intermediate_tensors is None:
            runner.intermediate_tensors = runner.get_model().make_empty_intermediate_tensors(
                batch_size=runner.max_num_tokens, dtype=self.model_config.dtype, device=self.device
            )


def _exit_after(pid: int) -> None:
    """A replica that is killed cannot stop its engine. The engine core follows when its ranks go."""
    try:
        owner = psutil.Process(pid)
        while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    except psutil.NoSuchProcess:
        pass
    os._exit(1)
