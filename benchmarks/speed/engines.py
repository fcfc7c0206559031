"""vLLM with no capture, and the peers that capture from it."""

import os
import tempfile
from pathlib import Path
from typing import Any

import PIL.Image
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from safetensors import safe_open

from benchmarks.speed.workloads import Model, Output, Workload, chat_text


class Plain:
    """Gets the threads, batch size and cache blocks that vlmtap picks, which suit it better than its own."""

    def __init__(self, model: Model, **engine_args: Any) -> None:
        os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
        if not torch.cuda.is_available():
            threads = max(len(os.sched_getaffinity(0)) // model.ranks, 1)
            # The older vLLM that vllm-lens needs would otherwise leave a core unused.
            os.environ.update(VLLM_CPU_OMP_THREADS_BIND="nobind", OMP_NUM_THREADS=str(threads))
            engine_args |= {"kv_cache_memory_bytes": 1 << 29, "block_size": 32, "max_num_seqs": 16}
            engine_args |= {"skip_mm_profiling": True, "async_scheduling": False}
        from vllm import LLM

        self._model, self._processor = model, hf.AutoProcessor.from_pretrained(model.path)
        self._llm = LLM(
            model.path,
            dtype=model.dtype,
            tensor_parallel_size=model.ranks,
            max_model_len=2048,
            mm_processor_kwargs=model.processor_args or None,
            **engine_args,
        )

    def run(self, workload: Workload, images: list[PIL.Image.Image]) -> list[Output]:
        from vllm import SamplingParams

        prompts = [
            {"prompt": chat_text(self._processor, prompt), "multi_modal_data": {"image": image}}
            for image in images
            for prompt in workload.prompts
        ]
        params = SamplingParams(
            max_tokens=workload.new_tokens or 1, temperature=0, extra_args=self._extra_args(workload)
        )
        return [
            Output(
                len(result.prompt_token_ids),
                list(result.outputs[0].token_ids)[: workload.new_tokens],
                self._features(workload, result),
            )
            for result in self._llm.generate(prompts, params, use_tqdm=False)
        ]

    def _extra_args(self, workload: Workload) -> dict[str, Any] | None:
        return None

    def _features(self, workload: Workload, result: Any) -> list[torch.Tensor]:
        return []


class _Residuals(Plain):
    """A peer that gives blocks' outputs. Its user applies the final norm."""

    def __init__(self, model: Model, **engine_args: Any) -> None:
        super().__init__(model, **engine_args)
        local = Path(model.path) / "model.safetensors"
        with safe_open(local if local.exists() else hf_hub_download(model.path, local.name), "pt") as weights:
            (name,) = (name for name in weights.keys() if name.endswith("model.norm.weight"))  # noqa: SIM118
            self._norm = weights.get_tensor(name).float()
        self._epsilon = hf.AutoConfig.from_pretrained(model.path).text_config.rms_norm_eps

    def _features(self, workload: Workload, result: Any) -> list[torch.Tensor]:
        layers, length = self._residuals(result), len(result.prompt_token_ids)
        if workload.point != "final":
            return list(layers)
        rows = layers[0, -1:] if workload.rows == "last" else layers[0, length:]
        return [torch.rms_norm(rows.float(), self._norm.shape, self._norm, self._epsilon)]

    def _residuals(self, result: Any) -> torch.Tensor:
        """`[layers, positions, width]`."""
        raise NotImplementedError


class Lens(_Residuals):
    def __init__(self, model: Model) -> None:
        super().__init__(model, mm_device_do_normalize=False)

    def _extra_args(self, workload: Workload) -> dict[str, Any]:
        return {"output_residual_stream": workload.layers(self._model)}

    def _residuals(self, result: Any) -> torch.Tensor:
        return result.activations["residual_stream"]


class ExtractHiddenStates(_Residuals):
    """Its layers are fixed at start, and it gives wrong rows on a hit in the prefix cache."""

    def __init__(self, model: Model, layers: list[int]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        connector = {"kv_connector": "ExampleHiddenStatesConnector"}
        if not torch.cuda.is_available():
            connector = {
                "kv_connector": "UnpinnedConnector",
                "kv_connector_module_path": f"{__package__}.unpinned",
            }
        inputs_of = {"eagle_aux_hidden_state_layer_ids": [layer + 1 for layer in layers]}
        super().__init__(
            model,
            enable_prefix_caching=False,
            enforce_eager=not torch.cuda.is_available(),
            speculative_config={
                "method": "extract_hidden_states",
                "num_speculative_tokens": 1,
                "draft_model_config": {"hf_config": inputs_of},
            },
            kv_transfer_config={
                **connector,
                "kv_role": "kv_producer",
                "kv_connector_extra_config": {"shared_storage_path": self._folder.name},
            },
        )

    def _residuals(self, result: Any) -> torch.Tensor:
        from vllm.distributed.kv_transfer.kv_connector.v1 import example_hidden_states_connector as connector

        saved = connector.load_hidden_states(result.kv_transfer_params["hidden_states_path"])
        return saved["hidden_states"].transpose(0, 1)
