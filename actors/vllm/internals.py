"""The parts of vLLM that vlmtap overrides, and whose renaming would otherwise go unnoticed.

An import or a call fails by itself if its target is gone. An override or a guarded patch would do nothing.
docs/upgrading-vllm.md says what each one is for.
"""

import sys
from importlib import import_module
from operator import attrgetter

from vlmtap.errors import UsageError

OVERRIDDEN = {
    "vllm.v1.core.sched.scheduler": (
        "Scheduler._get_local_prefix_cache_hit",
        "Scheduler._try_schedule_encoder_inputs",
        "Scheduler.update_from_output",
    ),
    "vllm.v1.worker.gpu_worker": (
        "Worker._make_model_runner",
        "Worker._maybe_get_memory_pool_context",
        "Worker._validate_triton",
        "Worker.compile_or_warm_up_model",
        "Worker.determine_available_memory",
        "Worker.execute_model",
        "Worker.init_device",
        "Worker.initialize_from_config",
        "Worker.load_model",
        "request_memory",
    ),
    "vllm.v1.worker.gpu.model_runner": (
        "GPUModelRunner._dummy_sampler_run",
        "GPUModelRunner._init_kv_zero_meta",
        "GPUModelRunner.prepare_inputs",
    ),
    "vllm.v1.kv_cache_interface": ("KVCacheConfig.needs_kv_cache_zeroing",),
    "vllm.v1.engine.utils": ("get_mp_context",),
    "vllm.renderers.base": ("BaseRenderer.start_mm_warmup_in_background", "maybe_make_thread_pool"),
    "vllm.distributed.utils": ("get_pp_indices",),
    "vllm.model_executor.layers.linear": (
        "MergedColumnParallelLinear.load_weights",
        "QKVParallelLinear.load_weights",
    ),
    "vllm.model_executor.model_loader.base_loader": ("BaseModelLoader.create_model",),
    "vllm.model_executor.models.interfaces": ("SupportsMRoPE.get_mrope_input_positions",),
    "vllm.model_executor.models.llava": (
        "LlavaForConditionalGeneration._image_pixels_to_features",
        "LlavaForConditionalGeneration._process_image_input",
        "LlavaMultiModalProcessor._call_hf_processor",
        "_get_num_hidden_layers",
    ),
    "vllm.model_executor.models.llava_next": ("LlavaNextForConditionalGeneration._image_pixels_to_features",),
    "vllm.model_executor.models.llava_onevision": (
        "LlavaOnevisionForConditionalGeneration._image_pixels_to_features",
        "LlavaOnevisionForConditionalGeneration._video_pixels_to_features",
    ),
}


def check_internals(everything: bool = False) -> None:
    """Refuse a vLLM that lacks one of them. An engine checks only the modules that it has imported."""
    for module, names in OVERRIDDEN.items():
        for name in names if everything or module in sys.modules else ():
            try:
                attrgetter(name)(import_module(module))
            except AttributeError:
                raise UsageError(f"this vLLM has no {module}.{name}, which capture relies on") from None
