"""Checks vLLM's version and the user's engine arguments, and refuses modes that would break capture."""

from importlib import metadata
from typing import Any

from vlmtap.actors.planning.context_length import FIT_TO_MEMORY
from vlmtap.errors import UsageError

VLLM_RELEASE = "0.36"

_OWN_SETTINGS = {
    "model": "--model",
    "tokenizer": "--model",
    "revision": "--revision",
    "dtype": "--dtype",
    "trust_remote_code": "--trust-remote-code",
    "tensor_parallel_size": "--tensor-parallel",
    "pipeline_parallel_size": "--pipeline-parallel",
    "data_parallel_size": "--replicas",
    "mm_processor_kwargs": "--processor-arg",
}
# Each mode, and the values that leave it off.
_REFUSED_MODES: dict[str, tuple[str, tuple[object, ...]]] = {
    "speculative_config": ("speculative decoding", ()),
    "spec_method": ("speculative decoding", ()),
    "spec_model": ("speculative decoding", ()),
    "compilation_config": ("a compilation config other than its own", ()),
    "decode_context_parallel_size": ("context parallelism", (1,)),
    "prefill_context_parallel_size": ("context parallelism", (1,)),
    "enable_dbo": ("dual-batch overlap", (False,)),
    "ubatch_size": ("micro-batching", (0, 1)),
    "enable_expert_parallel": ("expert parallelism", (False,)),
    "enable_lora": ("LoRA adapters", (False,)),
    "kv_transfer_config": ("a KV-cache connector", ()),
    "kv_offloading_size": ("KV-cache offloading", ()),
    "ec_transfer_config": ("an encoder-cache connector", ()),
    "kv_sharing_fast_prefill": ("fast prefill with shared KV", (False,)),
    "mm_encoder_tp_mode": ("a data-parallel vision tower", ("weights",)),
    "mm_encoder_only": ("an encoder-only engine", (False,)),
    "mm_device_do_normalize": ("image normalisation on the device", (False,)),
    "language_model_only": ("an engine without its tower", (False,)),
    "model_impl": ("the transformers back end", ("vllm",)),
    "logprobs_mode": ("other log-probabilities than the model's own", ("raw_logprobs",)),
    "runner": ("a pooling runner", ("generate",)),
    "hf_overrides": ("a config that differs from the checkpoint's", ()),
    "hf_config_path": ("a config that differs from the checkpoint's", (None, "")),
    "model_weights": ("weights from outside the checkpoint", (None, "")),
    "model_share_config": ("weights from outside the checkpoint", (None,)),
    "monokernel": ("a kernel that runs whole blocks", (False,)),
    "video_pruning_rate": ("the pruning of video tokens", (None, 0)),
    "enable_extensible_kv_cache": ("a KV cache that takes the memory which taps need", (False,)),
    "checkpoint_prepare_on_startup": ("an engine that waits to be restored", (False,)),
    "worker_cls": ("another worker class", ()),
    "scheduling_policy": ("another scheduling policy", ("priority",)),
    "scheduler_cls": ("another scheduler class", ()),
    "additional_config": ("another additional_config", ()),
}
_OUTSIDE_LOADERS = ("tensorizer", "ipc_cache", "modelexpress", "model_share")

CODE_ARGS = ("logits_processors", "model_class_overrides", "worker_extension_cls")
"""The engine arguments that name Python code to import."""

# Each argument that changes the features or what is generated, and the values that mean its default.
_NUMERIC_ARGS: dict[str, tuple[object, ...]] = {
    # Stores record these four even when they have their default values.
    **dict.fromkeys(("quantization", "quantization_config", "kv_cache_dtype", "disable_sliding_window"), ()),
    "load_format": ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"),
    **dict.fromkeys(("config_format", "tokenizer_mode"), ("auto", "hf")),
    **dict.fromkeys(
        ("generation_config", "convert", "mamba_cache_dtype", "mamba_ssm_cache_dtype"), ("auto",)
    ),
    **dict.fromkeys(
        (
            *CODE_ARGS,
            *("tokenizer_revision", "code_revision", "ignore_patterns", "skip_tokenizer_init", "tokens_only"),
            *("override_generation_config", "watermark_config", "diffusion_config", "use_fp64_gumbel"),
            *("kv_cache_dtype_skip_layers", "mm_encoder_attn_dtype", "mm_encoder_fp8_scale_path"),
            *("enable_mamba_cache_stochastic_rounding", "mamba_cache_philox_rounds", "masked_token_ids"),
        ),
        (None, False, "", [], {}),
    ),
}
_ROUNDING_ARGS = (
    *("quantization", "quantization_config", "kv_cache_dtype"),
    *("mamba_cache_dtype", "mamba_ssm_cache_dtype", "mm_encoder_attn_dtype"),
)
# The rest of these configs only picks kernels.
_NUMERIC_KEYS = {
    "attention_config": (
        *("use_non_causal", "indexer_kv_dtype"),
        *("use_prefill_query_quantization", "disable_flashinfer_q_quantization"),
    ),
    "mamba_config": ("enable_stochastic_rounding", "stochastic_rounding_philox_rounds"),
    "model_loader_extra_config": ("pattern",),
}


def check_engine_version() -> None:
    if not (version := metadata.version("vllm")).startswith(f"{VLLM_RELEASE}."):
        raise UsageError(f"capture cannot follow vllm {version}; install version {VLLM_RELEASE}")


def check_engine_args(args: dict[str, Any]) -> None:
    for name, value in args.items():
        if name in _OWN_SETTINGS:
            raise UsageError(f"engine argument {name} is one of vlmtap's settings; use {_OWN_SETTINGS[name]}")
        if name in _REFUSED_MODES:
            mode, off = _REFUSED_MODES[name]
            if value not in off:
                raise UsageError(f"capture cannot follow {mode}; drop the engine argument {name}")
        if name == "kernel_config" and isinstance(value, dict) and value.get("monokernel"):
            mode = _REFUSED_MODES["monokernel"][0]
            raise UsageError(f"capture cannot follow {mode}; drop monokernel from kernel_config")
        if name == "load_format" and str(value).lower() in _OUTSIDE_LOADERS:
            raise UsageError(f"load_format {value} takes weights from outside the checkpoint; drop it")
        if (name, value) == ("max_model_len", FIT_TO_MEMORY):
            continue
        if name in ("max_model_len", "max_num_seqs") and not (isinstance(value, int) and value > 0):
            raise UsageError(f"engine argument {name} must be a positive whole number, not {value!r}")


def numeric_engine_args(args: dict[str, Any]) -> dict[str, Any]:
    """Return the engine arguments that change the features, and so must match when a job resumes."""
    numeric = {
        name: args[name] for name, off in _NUMERIC_ARGS.items() if name in args and args[name] not in off
    }
    for name, keys in _NUMERIC_KEYS.items():
        config = args.get(name)
        if isinstance(config, dict) and (found := {key: config[key] for key in keys if config.get(key)}):
            numeric[name] = found
    return numeric


def is_quantised(config: Any, args: dict[str, Any], dtype: str) -> bool:
    """Whether the checkpoint or an engine argument rounds any value to fewer bits than `dtype` has."""
    if any(getattr(part, "quantization_config", None) for part in (config, config.get_text_config())):
        return True
    return any(args.get(name) not in (None, "auto", "float32", dtype) for name in _ROUNDING_ARGS)
