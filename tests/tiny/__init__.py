"""Tiny random-weight checkpoints of each model family, and pictures to show them. Nothing is downloaded."""

from pathlib import Path

import numpy as np
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

from tests.tiny.families import FAMILIES, TEXT_ONLY

__all__ = ["FAMILIES", "TEXT_ONLY", "build", "picture", "randomise", "with_tokens"]

_NORMS_THAT_ADD_ONE = ("Gemma3RMSNorm", "Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm")


def build(
    name, folder, *, seed=0, layers=4, heads=4, kv_heads=2, new_names=False, **config_overrides
) -> Path:
    """Write a float32 checkpoint and its processor. Other overrides go to the model's config."""
    decoder = {
        "hidden_size": 256,
        "intermediate_size": 384,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 4096,
    }
    config, processor = FAMILIES[name](decoder, config_overrides)
    auto_class = AutoModelForCausalLM if name in TEXT_ONLY else AutoModelForImageTextToText
    model = auto_class.from_config(config, dtype=torch.float32)
    randomise(model, seed)
    model.save_pretrained(folder, save_original_format=not new_names)
    processor.save_pretrained(folder)
    return Path(folder)


def with_tokens(folder, tokens) -> Path:
    """Add these tokens to a checkpoint's vocabulary, and draw its weights again."""
    processor = AutoProcessor.from_pretrained(folder)
    tokenizer = getattr(processor, "tokenizer", processor)
    tokenizer.add_tokens(tokens)
    model = getattr(transformers, AutoConfig.from_pretrained(folder).architectures[0]).from_pretrained(folder)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    randomise(model)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@torch.no_grad()
def randomise(model, seed=0):
    """Draw every weight, keeping activations of order 1. Unit norms and zero biases hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    for path, module in model.named_modules():
        if hasattr(module, "layer_scalar"):
            module.layer_scalar.fill_(0.8)
        for name, weight in module.named_parameters(recurse=False):
            noise = torch.randn(weight.shape, generator=generator)
            if name == "bias":
                weight.copy_(0.2 * noise)
            elif isinstance(module, torch.nn.Linear | torch.nn.Conv2d | torch.nn.Conv3d):
                weight.copy_(noise / weight[0].numel() ** 0.5)
            elif path.endswith(("experts", "mlp.gate")):
                weight.copy_(noise / weight.shape[-1] ** 0.5)
            elif name == "mm_input_projection_weight":
                weight.copy_(noise / len(weight) ** 0.5)
            elif hasattr(module, "embed_scale"):
                weight.copy_(noise / module.embed_scale)
            elif type(module).__name__ in _NORMS_THAT_ADD_ONE:
                weight.copy_(0.2 * noise)
            elif type(module).__name__ == "Gemma4RMSNorm" and path.endswith(("q_norm", "k_norm")):
                weight.copy_(0.4 + 0.08 * noise)  # Its scores are not scaled by the head's size.
            elif "Norm" in type(module).__name__ or name.startswith("lambda") or name.endswith("scale"):
                weight.copy_(1 + 0.2 * noise)
            else:
                weight.copy_(noise)


def picture(width, height, seed=0) -> np.ndarray:
    """`[height, width, 3]` uint8: coloured blocks under noise, so that no two patches look alike."""
    random = np.random.default_rng(seed)
    blocks = random.integers(0, 192, (8, 8, 3))
    coarse = blocks[np.arange(height) * 8 // height][:, np.arange(width) * 8 // width]
    return (coarse + random.integers(0, 64, coarse.shape)).astype(np.uint8)
