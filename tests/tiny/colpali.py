"""Has colpali-engine save a tiny retriever, an adapter of it, and the vectors that it computes with each.

It is a program, because importing colpali-engine changes how transformers renames weights.
"""

import sys
from pathlib import Path

import PIL.Image
import torch
import transformers as hf
from safetensors.torch import save_file

from tests.tiny import picture, randomise
from tests.tiny.retrievers import add_adapter, plain_model

PAGE, QUERY = picture(120, 90), "A red {cat}"
CLASSES = {
    "qwen2_vl": ("ColQwen2", "ColQwen2Processor"),
    "qwen2_5_vl": ("ColQwen2_5", "ColQwen2_5_Processor"),
    "qwen3_vl": ("ColQwen3", "ColQwen3Processor"),
    "qwen3_5": ("ColQwen3_5", "ColQwen3_5Processor"),
    "idefics3": ("ColIdefics3", "ColIdefics3Processor"),
}


@torch.no_grad()
def save(family, folder):
    from colpali_engine import models

    model_class, processor_class = (getattr(models, name) for name in CLASSES[family])
    plain = plain_model(family, folder / "plain")
    model, processor = (
        model_class(hf.AutoConfig.from_pretrained(plain)),
        processor_class.from_pretrained(plain),
    )
    randomise(model.eval())
    model.save_pretrained(folder / "base")
    for name in ("base", "adapter"):
        if name == "adapter":
            add_adapter(model, folder / "base", folder / name)
        processor.save_pretrained(folder / name)
        vectors = {
            "page": model(**processor.process_images([PIL.Image.fromarray(PAGE)]))[0],
            "query": model(**processor.process_queries([QUERY]))[0],
        }
        save_file(vectors, folder / f"{name}.safetensors")


if __name__ == "__main__":
    for family in CLASSES:
        save(family, Path(sys.argv[1], family))
