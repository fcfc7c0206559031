"""Tiny ColPali-style checkpoints in the layouts of their publishers, built with transformers alone."""

import json

import torch
import transformers as hf
from peft import LoraConfig, get_peft_model

from tests.tiny import build, randomise, with_tokens

QWEN_PAGE = "<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|>Describe the image."
# As in colpali-engine's training configs: the decoder's linear layers and the projection.
LORA_TARGETS = r".*(language_model|text_model).*_proj|.*custom_text_proj|linear"


def plain_model(family, folder):
    return with_tokens(build(family, folder, layers=2), ["<|im_start|>", "<|im_end|>", "<|endoftext|>"])


def retriever(family, architecture, folder, **config):
    """Save a bare model with a projection, as colpali-engine does. Return the model and its processor."""
    base = plain_model(family, folder.with_name("plain"))
    model, processor = hf.AutoModel.from_pretrained(base), hf.AutoProcessor.from_pretrained(base)
    model.custom_text_proj = torch.nn.Linear(256, 32)
    randomise(model)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    edit_json(folder / "config.json", architectures=[architecture], **config)
    edit_json(folder / "processor_config.json", processor_class=f"{architecture}Processor")
    return model, processor


@torch.no_grad()
def token_vectors(model, processor, text, image=None, columns=None):
    inputs = processor(text=[text], images=None if image is None else [image], return_tensors="pt")
    vectors = model.custom_text_proj(model(**inputs).last_hidden_state[0])
    return torch.nn.functional.normalize(vectors[:, :columns], dim=-1)


@torch.no_grad()
def add_adapter(model, base, folder, **settings):
    """Attach a random adapter to `model` in place, and save it as one of the checkpoint `base`."""
    torch.manual_seed(0)
    adapted = get_peft_model(model, LoraConfig(**{"r": 4, "target_modules": LORA_TARGETS} | settings)).eval()
    for weight in adapted.parameters():
        weight += 0.03 * torch.randn_like(weight) * weight.requires_grad
    adapted.save_pretrained(folder)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
