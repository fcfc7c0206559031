"""The fastest that a workload could go: its arithmetic, at this machine's rate of matrix multiplication."""

import time
from typing import Any

import torch
import transformers as hf

from benchmarks.speed.workloads import Model, Workload


def multiply_rate(dtype: str) -> float:
    """Operations a second, at best. On a CPU it goes through oneDNN, as vLLM's linear layers do."""
    gpu = torch.cuda.is_available()
    size = 8192 if gpu else 2048
    matrix = torch.randn(size, size, device="cuda" if gpu else "cpu").to(getattr(torch, dtype))
    seconds = []
    for _ in range(20):
        started = time.perf_counter()
        if gpu:
            (matrix @ matrix)[0, 0].item()
        else:
            torch.ops.mkldnn._linear_pointwise(matrix, matrix, None, "none", [], "")
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def operations(model: Model, workload: Workload, prompt_lengths: list[int]) -> float:
    """For one image, encoded once, and its prompts. Leaves out the projector and elementwise work."""
    config = hf.AutoConfig.from_pretrained(model.path)
    tower, decoder = config.vision_config, config.text_config
    patches = (tower.image_size // tower.patch_size) ** 2
    tower_blocks = tower.num_hidden_layers + 1 + getattr(config, "vision_feature_layer", -1)
    image_tokens = patches // getattr(config, "scale_factor", 1) ** 2
    tokens = sum(prompt_lengths) - (len(prompt_lengths) - 1) * image_tokens + max(workload.new_tokens - 1, 0)
    blocks = max(workload.layers(model), default=-1) + 1
    return (
        tower_blocks * patches * _per_row(tower, mlp_matrices=2, attended=patches)
        + blocks * tokens * _per_row(decoder, mlp_matrices=3, attended=prompt_lengths[0] / 2)
        + workload.new_tokens * 2 * decoder.hidden_size * decoder.vocab_size
    )


def _per_row(stack: Any, mlp_matrices: int, attended: float) -> float:
    width, heads = stack.hidden_size, stack.num_attention_heads
    shared = width * getattr(stack, "num_key_value_heads", heads) // heads
    return 2 * width * (2 * width + 2 * shared + mlp_matrices * stack.intermediate_size + 2 * attended)
