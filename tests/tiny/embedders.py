"""Tiny embedding checkpoints, saved by the libraries that define them."""

import torch
import transformers as hf

from tests.tiny import build, randomise

PROMPTS = {"query": "Find the picture.", "document": "Describe the picture."}


def sentence_transformer(family, folder, pooling="lasttoken", dense=True, **first):
    """Its model is saved without the output head, as a fine-tuned one is."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    steps = [modules.Transformer(str(build(family, folder / "base", layers=2)), **first)]
    steps.append(modules.Pooling(256, pooling))
    steps += [modules.Dense(256, 48), modules.Dense(48, 24, activation_function=torch.nn.Identity())] * dense
    model = SentenceTransformer(modules=[*steps, modules.Normalize()], prompts=PROMPTS, device="cpu")
    model.save_pretrained(str(folder / "model"), create_model_card=False)
    return folder / "model", SentenceTransformer(str(folder / "model"), device="cpu")


def colqwen2(folder):
    base = build("qwen2_vl", folder / "base", layers=2)
    config = hf.ColQwen2Config(vlm_config=hf.AutoConfig.from_pretrained(base), embedding_dim=32)
    model, plain = hf.ColQwen2ForRetrieval(config).eval(), hf.AutoProcessor.from_pretrained(base)
    randomise(model)
    processor = hf.ColQwen2Processor(plain.image_processor, plain.tokenizer)
    model.save_pretrained(folder / "model")
    processor.save_pretrained(folder / "model")
    return folder / "model", model, processor
