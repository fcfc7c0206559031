"""Qwen2 as a text model. vLLM builds it from Qwen3's modules only inside a vision model."""

from typing import Any

from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM, use_qwen2_attention


class Qwen2ForCausalLM(Qwen3ForCausalLM):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        use_qwen2_attention(vllm_config.model_config.hf_text_config)
        super().__init__(vllm_config=vllm_config, prefix=prefix)
