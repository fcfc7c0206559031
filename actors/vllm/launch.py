"""Starts vLLM's async engine with the settings that capture needs."""

import dataclasses
import logging
import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars

from vlmtap.actors.families import Family, VisionFamily
from vlmtap.actors.planning.context_length import FIT_TO_MEMORY
from vlmtap.actors.planning.hardware import usable_cores
from vlmtap.actors.planning.plan import EnginePlan
from vlmtap.actors.preloaded import PreloadedProcess, end_with_parent, import_modules
from vlmtap.actors.resource_tracker import use_detached_tracker
from vlmtap.actors.vllm import cpu, models
from vlmtap.actors.vllm.memory import needed_kv_bytes
from vlmtap.actors.vllm.request_metadata import HEADS, KEY, MOST_KV_BYTES, OWNER_VARIABLE
from vlmtap.errors import UsageError
from vlmtap.patching import replaced, set_existing

if TYPE_CHECKING:
    from vlmtap.actors.vllm.client import VllmClient

_MEMORY_ARGS = {"gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override"}


def launch(
    plan: EnginePlan,
    spans_nodes: bool,
    engines_on_node: int,
    core: PreloadedProcess,
    report: Callable[[str], None],
) -> "VllmClient":
    _set_environment(plan, spans_nodes, engines_on_node)
    report("Importing vLLM")
    if plan.source.checks_weights:  # The files are here by now, so a bar would only count them.
        core.call(disable_progress_bars)
    core.call(import_modules, "vllm.v1.engine.core")
    if not plan.gpu or plan.ranks == 1:  # Other ranks are spawned, and import it themselves.
        core.call(import_modules, "vlmtap.actors.vllm.worker")
    import_modules("vllm.v1.engine.async_llm")
    from vllm import AsyncEngineArgs
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform
    from vllm.renderers import base as renderers
    from vllm.v1.engine import utils as engine_utils
    from vllm.v1.engine.async_llm import AsyncLLM

    from vlmtap.actors.vllm.client import VllmClient

    if current_platform.device_type != ("cuda" if plan.gpu else "cpu"):
        raise UsageError(
            f"the engine is planned for a {'GPU' if plan.gpu else 'CPU'}, but vLLM has chosen "
            f"{type(current_platform).__name__}; set CUDA_VISIBLE_DEVICES before you import vLLM"
        )
    models.register()  # vLLM has called it already if this process used vLLM before, but to no effect.
    known = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
    if unknown := sorted(set(plan.settings.engine_args) - known):
        raise UsageError(f"vLLM has no engine argument {unknown[0]}; see vllm.AsyncEngineArgs")
    family = plan.load_family()
    args = (
        _defaults(plan, family, spans_nodes)
        | family.engine_args
        | plan.settings.engine_args
        | _required(plan, family)
    )
    alone = plan.ranks == 1 and args["distributed_executor_backend"] == "uni"
    context = SimpleNamespace(Process=partial(_CoreProcess, core, alone))
    make_pool = renderers.maybe_make_thread_pool
    with (
        # vLLM configures logging, which would close every handler of this process.
        replaced(logging, "shutdown", lambda handlers: None),
        # vLLM would warm up its own processor, which few models here use.
        replaced(renderers.BaseRenderer, "start_mm_warmup_in_background", lambda renderer: None),
        # vLLM would copy the tokenizer for each of its threads. Its pool also grows when it needs to.
        replaced(renderers, "maybe_make_thread_pool", lambda tokenizer, copies: make_pool(tokenizer, 1)),
        nullcontext() if are_progress_bars_disabled() else disable_progress_bars(),
        replaced(engine_utils, "get_mp_context", lambda: context),
        # vLLM inspects a new architecture in a slow subprocess, only so that it can fork this one.
        replaced(registry, "_run_in_subprocess", lambda inspect: inspect()),
    ):
        config = AsyncEngineArgs(**args).create_engine_config()
        if plan.settings.engine_args.get("max_model_len", FIT_TO_MEMORY) == FIT_TO_MEMORY:
            # vLLM then lowers the context length to what its KV cache holds, where it would refuse to start.
            set_existing(config.model_config, "original_max_model_len", FIT_TO_MEMORY)
        if alone:  # The threads that this starts would make forking a rank unsafe.
            core.call(_load_processor, config)
        else:  # The queue to the ranks has a name in /dev/shm for as long as the model loads.
            core.call(use_detached_tracker)
        device, compiled = "GPU" if plan.gpu else "CPU", plan.load_scope.compiled_points is not None
        report(f"Loading {'and compiling ' * compiled}the model ({plan.info.catalog.dtype}, {device})")
        llm = AsyncLLM.from_vllm_config(config, disable_log_stats=args["disable_log_stats"])
    return VllmClient(llm, family, plan)


class _CoreProcess:
    """Stands in for the process that vLLM would spawn, and runs the engine core in the preloaded one."""

    def __init__(
        self, core: PreloadedProcess, alone: bool, target: Callable[..., None], name: str, kwargs: Any
    ) -> None:
        """`alone` says that the core holds the only rank."""
        self._core, self._alone, self._run = core, alone, partial(target, **kwargs)

    def start(self) -> None:
        self._core.call(end_with_parent)  # vLLM would wait five minutes for a dead replica's handshake.
        self._core.call(self._run)
        self._core.finish()

    def terminate(self) -> None:
        """A core with no other ranks leaves nothing behind, so it need not take seconds to clean up."""
        (self._core.process.kill if self._alone else self._core.process.terminate)()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._core.process, name)


def _load_processor(config: Any) -> None:
    """Cache the processor that the core's scheduler will need, while the replica loads its own."""
    from vllm.multimodal import MULTIMODAL_REGISTRY
    from vllm.multimodal.encoder_budget import MultiModalBudget
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    if config.model_config.supports_multimodal_inputs:
        with suppress(Exception):  # The replica and the scheduler make this call too, and report its error.
            MultiModalBudget(config, MULTIMODAL_REGISTRY)


def _set_environment(plan: EnginePlan, spans_nodes: bool, engines_on_node: int) -> None:
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_COMPUTE_NANS_IN_LOGITS="1")
    # A forked rank cannot use a GPU if any library has so much as counted the cards before the fork.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn" if plan.gpu else "fork"
    os.environ[models.ENGINE_VARIABLE] = "1"
    os.environ["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "0"  # Such graphs would replay without running the hooks.
    if not spans_nodes:
        os.environ[OWNER_VARIABLE] = str(os.getpid())
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if plan.gpu and plan.info.catalog.dtype == "float32":
        os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")  # Its attention would round to TF32's ten bits.
    if not plan.gpu:
        os.environ[cpu.FORCE_VARIABLE] = "1"
        # An empty value hides GPUs too, but vLLM then takes Triton for usable, and some models launch it.
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        os.environ["OMP_NUM_THREADS"] = str(max(usable_cores() // (plan.ranks * engines_on_node), 1))


def _defaults(plan: EnginePlan, family: Family, spans_nodes: bool) -> dict[str, Any]:
    args: dict[str, Any] = {
        "max_num_seqs": plan.info.batch_size,
        "distributed_executor_backend": "ray" if spans_nodes else "mp" if plan.ranks > 1 else "uni",
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
    }
    if family.takes_images:
        args |= {"limit_mm_per_prompt": {"video": 0}, "skip_mm_profiling": not plan.gpu}
    if isinstance(family, VisionFamily):  # vlmtap runs the processor itself.
        args |= {"mm_processor_cache_gb": 0, "mm_device_do_normalize": False}
    if plan.gpu:
        args["max_num_batched_tokens"] = max(8192, plan.info.batch_size)  # vLLM's 2,048 is three images.
    else:
        args["kv_cache_memory_bytes"] = needed_kv_bytes(plan, family)
        args |= {"block_size": 32, "max_num_batched_tokens": max(2048, plan.info.batch_size)}
        args["async_scheduling"] = False  # The cores that would schedule ahead are busy with the step.
    return args


def _required(plan: EnginePlan, family: Family) -> dict[str, Any]:
    settings, shapes = plan.settings, plan.info.catalog.op_sizes.heads
    heads = {name: [str(path), shapes[name].digest] for name, path in settings.heads.items()}
    for_ranks: dict[str, object] = {KEY: dataclasses.asdict(plan.load_scope), HEADS: heads}
    if plan.gpu and plan.shares_gpu and _MEMORY_ARGS.isdisjoint(settings.engine_args):
        for_ranks[MOST_KV_BYTES] = needed_kv_bytes(plan, family)
    return {
        "model": plan.source.path,
        "max_model_len": plan.info.max_tokens,
        "revision": plan.source.revision,
        "dtype": plan.info.catalog.dtype,
        "trust_remote_code": settings.trust_remote_code,
        "tensor_parallel_size": settings.tensor_parallel,
        "pipeline_parallel_size": settings.pipeline_parallel,
        "mm_processor_kwargs": settings.processor_args or None,
        "model_impl": "vllm",
        "runner": "generate",
        "logprobs_mode": "raw_logprobs",
        "enforce_eager": plan.load_scope.compiled_points is None,
        # A tapped rank cannot fuse these two, and would wait for ever in another collective than the rest.
        "compilation_config": {"pass_config": {"fuse_allreduce_rms": False}},
        "enable_extensible_kv_cache": False,  # It would grow into the memory that capture needs.
        "worker_cls": "vlmtap.actors.vllm.worker.CaptureWorker",
        "scheduling_policy": "priority",
        "scheduler_cls": "vlmtap.actors.vllm.scheduler.CaptureScheduler",
        # Part of the compile cache's key, so a graph is reused only for the same points.
        "additional_config": for_ranks,
    }
