"""Adapters whose every weight is random, and the models that they make of their bases."""

import json
import re
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from tests.tiny import picture

WEIGHTS = "adapter_model.safetensors"


def load(folder):
    """Refuses a folder that lacks a weight, or has one too many."""
    name = json.loads(Path(folder, "config.json").read_text())["architectures"][0]
    model, loading = getattr(transformers, name).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(loading.values()), loading
    return model


@torch.no_grad()
def train(base, folder, *, seed=0, added_tokens=0, **settings):
    """Saves an adapter, and gives peft's unmerged model."""
    torch.manual_seed(seed)
    model = load(base)
    if added_tokens:
        model.resize_token_embeddings(model.config.get_text_config().vocab_size + added_tokens)
    model = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 6} | settings)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight += 0.03 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=True if added_tokens else "auto")
    return model


def rename(folder, renamings):
    """Makes the adapter one that an older transformers trained."""

    def old(name):
        for pattern, replacement in renamings.items():
            name = re.sub(pattern, replacement, name)
        return name

    path, prefix = Path(folder, WEIGHTS), "base_model.model."
    tensors = load_file(path)
    renamed = {prefix + old(key.removeprefix(prefix)): tensor.clone() for key, tensor in tensors.items()}
    assert renamed.keys() != tensors.keys()
    save_file(renamed, path)
    config = json.loads(Path(folder, "adapter_config.json").read_text())
    patterns = ("rank_pattern", "alpha_pattern")
    configure(folder, **{key: {old(name): one for name, one in config[key].items()} for key in patterns})


def configure(folder, **changes):
    path = Path(folder, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@torch.no_grad()
def logits(model, folder):
    """Of a prompt that `folder`'s processor makes, with an image if it takes one."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    if not hasattr(processor, "image_processor"):
        return model(**processor("What is it?", return_tensors="pt")).logits
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    return model(**processor(text=[text], images=[picture(70, 50)], return_tensors="pt")).logits
