"""vLLM's GPU worker and model runner, less what only a GPU has."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import psutil
import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  # vLLM's own stand-ins for streams, events and pinned memory.
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from vlmtap.actors.vllm.cpu import heap
from vlmtap.actors.vllm.cpu.experts import TorchExperts
from vlmtap.actors.vllm.cpu.layers import replace_activations
from vlmtap.actors.vllm.cpu.linear import linear, packing_linear
from vlmtap.actors.vllm.cpu.linear_attention import TorchGatedDeltaNet
from vlmtap.patching import set_existing

_DEFAULT_KV_BYTES = 4 << 30

UnquantizedFusedMoEMethod.register_oot(TorchExperts)
QwenGatedDeltaNetAttention.register_oot(TorchGatedDeltaNet)


class CpuModelRunner(GPUModelRunner):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.model_config.enforce_eager:
            replace_activations(self.get_model())
        if isinstance(self.model_state, MambaHybridModelState):
            # The layers move their states from block to block themselves, where vLLM would launch kernels.
            set_existing(self.model_state, "prefix_caching", False)

    def _dummy_sampler_run(self, hidden_states: torch.Tensor) -> None:
        """It measures the memory of sampling settings that no request has."""

    def _init_kv_zero_meta(self) -> None:
        self.kv_block_zeroer = self

    def zero_block_ids(self, block_ids: list[int]) -> None:
        layers, index = self.compilation_config.static_forward_context, torch.tensor(block_ids)
        for group in (group for groups in self.attn_groups for group in groups):
            for name in group.layer_names if isinstance(group.kv_cache_spec, AttentionSpec) else ():
                layers[name].kv_cache.unflatten(0, (self.kv_cache_config.num_blocks, -1))[index] = 0


class CpuWorker(Worker):
    def init_device(self) -> None:
        self.device, self.requested_memory = torch.device("cpu"), psutil.virtual_memory().total
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            current_platform.dist_backend,
        )
        set_random_seed(self.model_config.seed)
        self._init_workspace_and_model_runner()
        gemm = packing_linear if self.model_config.enforce_eager else linear
        set_existing(layer_utils, "default_unquantized_gemm", gemm)
        heap.install()

    def determine_available_memory(self) -> int:
        if self.compilation_config.mode != CompilationMode.NONE:
            self.model_runner.profile_run()  # This compiles the model for any number of tokens.
        return self.cache_config.kv_cache_memory_bytes or _DEFAULT_KV_BYTES

    def compile_or_warm_up_model(self) -> CompilationTimes:
        if self.compilation_config.cudagraph_mode != CUDAGraphMode.NONE:
            self.model_runner.capture_model()
        return CompilationTimes(self.compilation_config.compilation_time, 0.0)

    def _make_model_runner(self) -> CpuModelRunner:
        return CpuModelRunner(self.vllm_config, self.device)

    def _validate_triton(self) -> None:
        """Its kernels are replaced."""

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()
