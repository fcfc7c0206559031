"""A subclass of vLLM's worker that installs capture as the model loads."""

import os
import resource
import threading
import time
from collections import Counter
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import msgspec
import psutil
import torch
from vllm.compilation.counter import compilation_counter
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.platforms import current_platform

from vlmtap.actors import pixel_buffer
from vlmtap.actors.families import Family, VisionFamily, find_family
from vlmtap.actors.planning.load_scope import LoadScope
from vlmtap.actors.protocol import BlockSpec, DeferredOps, RankReport
from vlmtap.actors.vllm import early_exit, hook_sites, models
from vlmtap.actors.vllm.encoder import wrap_encoder
from vlmtap.actors.vllm.internals import check_internals
from vlmtap.actors.vllm.key_cache import KeyCache
from vlmtap.actors.vllm.memory import budgeting_free_memory
from vlmtap.actors.vllm.output_head import find_operations
from vlmtap.actors.vllm.request_metadata import HEADS, KEY, MOST_KV_BYTES, OWNER_VARIABLE, read_capture_plan
from vlmtap.actors.vllm.runner import CaptureRunner, StepLayout
from vlmtap.actors.worker import hooks
from vlmtap.actors.worker.added_heads import load_added_head
from vlmtap.actors.worker.buffers import CaptureBuffers
from vlmtap.actors.worker.device import PEAK_BYTES, noting_syncs, use_full_float32
from vlmtap.actors.worker.editor import Editor, EditSlots
from vlmtap.actors.worker.last_block import LastBlockPruner
from vlmtap.actors.worker.outputs import OutputSender
from vlmtap.actors.worker.recorder import Recorder
from vlmtap.actors.worker.tracker import BatchSegment, ColumnShard
from vlmtap.errors import UsageError
from vlmtap.taps.shapes import HeadShape

if current_platform.device_type == "cpu":
    from vlmtap.actors.vllm.cpu.worker import CpuWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker  # type: ignore[no-redef]


class CaptureWorker(Worker):
    """One rank. vLLM calls its overrides, and the replica calls its other public methods with `ask_ranks`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._load_scope = LoadScope(**self.vllm_config.additional_config[KEY])
        self._keys: dict[str, int] = {}
        self._counts: Counter[str] = Counter()
        self._self_test = ExitStack()
        self._self_testing = self._uncompiled = False
        self._syncs: Counter[str] = Counter()
        self._peak_bytes = 0
        if owner := os.environ.get(OWNER_VARIABLE):
            threading.Thread(target=_exit_after, args=(int(owner),), daemon=True).start()

    def init_device(self) -> None:
        shares_gpu = MOST_KV_BYTES in self.vllm_config.additional_config
        with budgeting_free_memory() if shares_gpu else nullcontext():
            super().init_device()
        use_full_float32()
        if self.parallel_config.world_size == 1 and self.distributed_init_method.startswith("file://"):
            # A single rank ends by being killed, and has no more use for the file through which ranks meet.
            Path(self.distributed_init_method.removeprefix("file://")).unlink(missing_ok=True)

    def load_model(self, **kwargs: Any) -> None:
        family, load_scope = find_family(self.model_config.hf_config), self._load_scope
        with (
            models.patched_model_loading(family, load_scope.vision_blocks),
            family.loading(load_scope.vision_blocks),
            early_exit.loading_first_blocks(load_scope.decoder_blocks),
        ):
            super().load_model(**kwargs)
        check_internals()  # After loading, so that the model's own module is checked too.
        model = self.model_runner.get_model()
        decoder = hook_sites.find_decoder(model, family.text_config)
        if not load_scope.decoder_blocks:
            early_exit.bypass_decoder(decoder.module)
        if load_scope.tower_stop and isinstance(family, VisionFamily):
            early_exit.stop_tower(model.get_submodule(family.tower_blocks.engine), load_scope.tower_stop)
        self._trim_last_block(decoder, family)
        self._install(model, decoder, family)
        if load_scope.decoder_blocks < family.text_config.num_hidden_layers:
            # Only now, since installing compares our output head with the model's.
            early_exit.bypass_output_head(model, self.model_config.get_vocab_size())

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        kv_cache_config.needs_kv_cache_zeroing = True  # As the scheduler has it.
        super().initialize_from_config(kv_cache_config)

    def determine_available_memory(self) -> int:
        """Reserve memory for capture. vLLM's profiling run includes the compiled buffers, but has no taps."""
        sized_by_hand = self.cache_config.kv_cache_memory_bytes
        available = super().determine_available_memory() - (0 if sized_by_hand else PEAK_BYTES)
        return min(available, self.vllm_config.additional_config.get(MOST_KV_BYTES, available))

    def execute_model(self, scheduler_output: Any) -> Any:
        for request_id in scheduler_output.finished_req_ids & self._keys.keys():
            self._recorder.close(key := self._keys.pop(request_id))
            self._key_cache.close(key)
            self._last_block.close(key)
        for request in scheduler_output.scheduled_new_reqs:
            if capture_plan := read_capture_plan(request.sampling_params):
                self._keys[request.req_id] = capture_plan.key
                self._recorder.open(capture_plan)
                self._last_block.open(capture_plan)
                blocks = any(isinstance(change, BlockSpec) for change in capture_plan.changes)
                if blocks or any(spec.keys is not None for spec in capture_plan.specs):
                    self._key_cache.open(capture_plan.key, request.block_ids)
        self._key_cache.follow(scheduler_output.scheduled_cached_reqs, self._keys)
        self._counts["preemptions"] += len(scheduler_output.preempted_req_ids or ())
        if not self._self_testing or self._uncompiled:
            return self._step(scheduler_output)
        self._buffers.fill_with_nan()
        with noting_syncs(self.device, self._syncs):
            return self._step(scheduler_output)

    def begin_self_test(self, uncompiled: bool) -> None:
        """Until `end_self_test`, run eagerly if `uncompiled`, or else fill the buffers with NaN each step."""
        self._self_testing, self._uncompiled = True, uncompiled
        if uncompiled and self._load_scope.compiled_points is not None:
            self._self_test.enter_context(self.model_runner.without_graphs(self._decoder))
            for hook_site in self._compiled_hook_sites:
                self._self_test.callback(hooks.attach(hook_site, self._recorder))

    def end_self_test(self) -> None:
        if self._uncompiled:
            torch.accelerator.empty_cache()  # What the reference needed is no part of the fast path's peak.
        else:
            self._peak_bytes = max(self._peak_bytes, self._memory_taken())
        self._self_testing = self._uncompiled = False
        self._self_test.close()

    def capture_report(self) -> dict[str, Any]:
        """Return a `RankReport`. Its syncs are those of the self-tests since the last report."""
        name, budget = current_platform.get_device_name(self.device.index or 0), self.requested_memory
        sizes = list(self.compilation_config.cudagraph_capture_sizes or ())
        syncs, self._syncs = dict(self._syncs), Counter()
        step_tokens = self.scheduler_config.max_num_batched_tokens
        return msgspec.to_builtins(RankReport(name, self._peak_bytes, budget, step_tokens, sizes, syncs))

    def connect_capture(self, address: str, secret: str) -> bool:
        """Connect to the replica's receiver, and return whether this rank can compute logits."""
        self._sender.connect(address, secret)
        return self._operations.output is not None

    def add_head(self, name: str, path: str, shape: dict[str, Any]) -> str | None:
        """Load a head whose `HeadShape` is `shape`. Return the reason if this rank cannot."""
        # vLLM measures the activations only on a GPU, and only if it sized the KV cache itself.
        reserved = PEAK_BYTES + int(getattr(self, "peak_activation_memory", 0))
        try:
            head = load_added_head(name, path, HeadShape(**shape), self.device, reserved)
        except UsageError as error:
            return str(error)
        self._operations.heads[name] = head
        return None

    def drop_head(self, name: str) -> None:
        self._operations.heads.pop(name, None)

    def reaches_pixel_buffer(self, address: pixel_buffer.BufferAddress) -> bool:
        return pixel_buffer.can_reach(address)

    @torch.inference_mode()
    def apply_deferred_ops(self, encoded: bytes) -> bytes:
        """Apply encoded `DeferredOps`. Only the last stage's first rank returns the float32 result."""
        if not get_pp_group().is_last_rank:
            return b""
        work = msgspec.msgpack.decode(encoded, type=DeferredOps)
        members = torch.frombuffer(bytearray(work.values), dtype=torch.float32).view(work.shape)
        results = [self._operations.run(work.ops, rows, work.indexed, self.device) for rows in members]
        return b"" if get_tensor_model_parallel_rank() else torch.stack(results).numpy().tobytes()

    def capture_stats(self) -> dict[str, int]:
        holders = self._keys, self._recorder.tracker, self._recorder.editor, self._key_cache, self._sender
        overlapped = self.scheduler_config.async_scheduling
        return {
            **self._counts,
            "held": sum(len(one) for one in holders) + len(self._recorder.knockout) + len(self._last_block),
            "rows_saved": self._last_block.rows_saved,
            "async_scheduling": overlapped,
            "decoder_blocks": len(self.get_kv_cache_layer_configs()),
            "graphs_compiled": compilation_counter.num_aot_compiles,
            "graphs_loaded": compilation_counter.num_aot_artifacts_loaded,
        }

    def _memory_taken(self) -> int:
        if self.device.type == "cpu":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        # The allocator keeps what it once needed, so what is taken now is the peak.
        return self.init_snapshot.free_memory - torch.cuda.mem_get_info(self.device)[0]

    def _make_model_runner(self) -> CaptureRunner:
        return CaptureRunner(self.vllm_config, self.device, self._announce)

    def _step(self, scheduler_output: Any) -> Any:
        with self._recorder.step():
            output = super().execute_model(scheduler_output)
            if not self._uncompiled:
                self._buffers.drain(self._recorder)
        return output

    def _install(self, model: Any, decoder: hook_sites.LoadedDecoder, family: Family) -> None:
        rank, ranks = get_tensor_model_parallel_rank(), self.parallel_config.tensor_parallel_size
        load_scope, runner, config = self._load_scope, self.model_runner, self.vllm_config
        in_decoder = list(hook_sites.find_hook_sites(decoder, family.table.sites(), rank, ranks))
        eager, compiled, in_slots, slots = list(in_decoder), [], [], None
        if load_scope.compiled_points is not None:
            eager, compiled = (
                [],
                [hook_site for hook_site in in_decoder if hook_site.point in load_scope.compiled_points],
            )
            tokens = runner.max_num_tokens
            recipes = load_scope.patches * tokens + sum(load_scope.edit_slots.values()) * runner.max_num_reqs
            in_slots = [hook_site for hook_site in in_decoder if hook_site.point in load_scope.edit_slots]
            # The pipeline stages each hold only some of the points.
            counts = {hook_site.point: load_scope.edit_slots[hook_site.point] for hook_site in in_slots}
            widest = max((hook_site.width for hook_site in in_slots), default=0)
            slots = EditSlots(counts, tokens, recipes, widest, self.device)
        column_shards = {}
        if isinstance(family, VisionFamily) and get_pp_group().is_first_rank:
            sites = {name: site for name, site in family.tower_sites().items() if load_scope.reaches(name)}
            eager += hook_sites.find_hook_sites(model, sites, rank, ranks)
            column_shards["image_embeds"] = ColumnShard(reports=rank == 0)
        column_shards |= {hook_site.point: hook_site.column_shard for hook_site in eager + compiled}

        self._decoder, self._compiled_hook_sites = decoder.module, compiled
        self._sender = OutputSender(self.device)
        self._operations = find_operations(model, decoder.norm, config.additional_config[HEADS], config)
        if load_scope.whole_logits:
            self._operations = self._operations.with_float32_head()
        attending = {hook_site.point: hook_site.module for hook_site in in_decoder if hook_site.attends}
        two_way = {f"layer.{index}.attention" for index in family.two_way_blocks} & attending.keys()
        self._key_cache = KeyCache(runner, attending, two_way)
        editable = [hook_site for hook_site in eager + in_slots if hook_site.editable]
        editor = Editor(
            {hook_site.point: hook_site.width for hook_site in editable},
            slots,
            {hook_site.point: hook_site.column_shard for hook_site in editable},
            self._operations,
        )
        hook_sites.keep_inputs_unquantised(eager + compiled + in_slots)
        self._recorder = Recorder(
            column_shards, self._sender.send, self._operations, editor, self._key_cache.layer
        )
        self._buffers = CaptureBuffers(runner.max_num_tokens, self.model_config.dtype, self.device)
        for hook_site in eager:
            if hook_site.editable:
                hooks.attach_editor(hook_site, editor)
            if hook_site.attends:
                hooks.attach_knockout(hook_site, self._recorder.knockout)
            hooks.attach(hook_site, self._recorder)
        if slots is not None:
            for hook_site in in_slots:
                hooks.attach_slots(hook_site, slots)
        for hook_site in compiled:
            hooks.attach_in_graph(hook_site, self._buffers.add(hook_site.point, hook_site.width))
        if isinstance(family, VisionFamily):
            wrap_encoder(model, family, self._recorder, self.device, self.model_config.dtype)
        if not family.table.known:
            hooks.guard_residual_stream(decoder.layers[-1], decoder.norm, self._recorder)

    def _trim_last_block(self, decoder: hook_sites.LoadedDecoder, family: Family) -> None:
        """Install the `LastBlockPruner`, except in a compiled graph, whose row count cannot change midway."""
        last, load_scope = self._load_scope.decoder_blocks - 1, self._load_scope
        sites = family.table.block(last) if last >= 0 else {}
        mlp = sites["mlp"].module if "mlp" in sites else None
        inner = {
            f"layer.{last}.{part}" for part, site in sites.items() if str(site.module).startswith(f"{mlp}.")
        }
        self._last_block = LastBlockPruner(inner)
        if (
            mlp
            and family.table.rowwise_mlp
            and load_scope.compiled_points is None
            and get_pp_group().is_last_rank
        ):
            self._last_block.install(decoder.layers[last].get_submodule(mlp))

    def _announce(self, step: StepLayout) -> None:
        """Tell the recorder whose rows the decoder's batch holds. A request with no plan gets the key -1."""
        segments = [
            BatchSegment(
                self._keys.get(request_id, -1), start, int(step.computed[n]), int(step.starts[n + 1]) - start
            )
            for n, request_id in enumerate(step.request_ids)
            for start in [int(step.starts[n])]
        ]
        self._counts["steps"] += 1
        self._counts["shared_steps"] += len(segments) > 1
        self._recorder.expect("tokens", segments)
        self._last_block.expect(segments)


def _exit_after(pid: int) -> None:
    """Exit when the replica dies, since a killed replica cannot stop its engine.

    vLLM's engine core then exits too, because its ranks are gone.
    """
    try:
        owner = psutil.Process(pid)
        while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    except psutil.NoSuchProcess:
        pass
    os._exit(1)
