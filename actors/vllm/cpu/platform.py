"""What vLLM asks of a device, answered for a CPU. vLLM imports this module while it imports itself."""

import os
from importlib import import_module
from typing import Any

import psutil
import torch
from vllm.platforms.interface import Platform, PlatformEnum

from vlmtap.errors import UsageError

_PACKAGE = __name__.rpartition(".")[0]


class TorchCpuPlatform(Platform):
    # To vLLM it is out of tree, since its own CPU platform takes compiled kernels for granted.
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend = "gloo"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        if vllm_config.model_config is not None and vllm_config.model_config.quantization:
            raise UsageError(
                "vLLM has no CPU kernels for quantised weights; use a GPU, or the original model"
            )
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = f"{_PACKAGE}.worker.CpuWorker"
        vllm_config.parallel_config.disable_custom_all_reduce = True
        compilation = vllm_config.compilation_config
        # vLLM fills these in only together with the sizes of CUDA graphs.
        compilation.compile_sizes = compilation.compile_sizes or []
        compilation.inductor_compile_config |= {
            "size_asserts": False,
            "combo_kernels": False,
            "benchmark_combo_kernel": False,
        }
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: Any = None
    ) -> str:
        if attn_selector_config.use_mla or attn_selector_config.use_sparse:
            raise UsageError("latent and sparse attention have no CPU kernels; run this model on a GPU")
        return f"{_PACKAGE}.attention.TorchAttentionBackend"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return f"{_PACKAGE}.communicator.SharedMemoryCommunicator"

    @classmethod
    def get_pass_manager_cls(cls) -> str:
        return f"{_PACKAGE}.compilation.CpuPassManager"

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        from vlmtap.actors.vllm.cpu import batch_kernels, sampling_kernels

        batch_kernels.register()
        sampling_kernels.register()

    @classmethod
    def import_ir_kernels(cls) -> None:
        super().import_ir_kernels()
        import_module(f"{_PACKAGE}.layers")

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: Any) -> Any:
        from vllm.config.kernel import IrOpPriorityConfig

        from vlmtap.actors.vllm.cpu.layers import OPS, PROVIDER

        own = OPS if vllm_config.model_config and vllm_config.model_config.enforce_eager else ()
        return IrOpPriorityConfig.with_default(["native"], **{name: [PROVIDER, "native"] for name in own})

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's are all for GPUs."""

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return f"CPU with {torch.backends.cpu.get_cpu_capability()}"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return psutil.virtual_memory().total

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return psutil.Process().memory_info().rss

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return torch.get_num_threads()

    @classmethod
    def set_device(cls, device: Any) -> None:
        """There is only one."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """vLLM seeds the CPU's generator itself."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return True

    @classmethod
    def use_custom_op_collectives(cls) -> bool:
        return True

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True
