"""Tiny rerankers and classifiers, and the scores that their authors' libraries and instructions give."""

import PIL.Image
import torch
import transformers as hf

from tests.tiny import build, randomise, with_tokens

JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)


def qwen_reranker(family, folder):
    """A language model whose tokenizer has the words "yes" and "no"."""
    return with_tokens(build(family, folder, layers=2), ["yes", "no"])


def qwen3_vl_reranker(folder):
    return qwen_reranker("qwen3_vl", folder / "Qwen3-VL-Reranker-2B")


@torch.no_grad()
def qwen3_vl_score(folder, query, document, instruction=None):
    """The query and the document are lists of images and texts. An image must have 4 to 1,800 tokens."""
    model = hf.Qwen3VLForConditionalGeneration.from_pretrained(folder)
    processor = hf.AutoProcessor.from_pretrained(folder)
    instruction = instruction or "Given a search query, retrieve relevant candidates that answer the query."
    parts = [f"<Instruct>: {instruction}", "<Query>:", *query, "\n<Document>:", *(document or ["NULL"])]
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts
    ]
    turns = [{"role": "system", "content": JUDGE}, {"role": "user", "content": content}]
    pictures = [PIL.Image.fromarray(part) for part in parts if not isinstance(part, str)]
    pictures = [one.resize([round(side / 32) * 32 for side in one.size]) for one in pictures]
    text = processor.apply_chat_template(turns, add_generation_prompt=True)
    inputs = processor(text=[text], images=pictures or None, do_resize=False, return_tensors="pt")
    yes, no = model(**inputs).logits[0, -1, processor.tokenizer.convert_tokens_to_ids(["yes", "no"])]
    return torch.sigmoid(yes - no)[None]


def classifier(family, folder, labels=1, pads_with_end=False):
    """Return the folder of a `...ForSequenceClassification`, the model and its processor."""
    base = build(family, folder / "base", layers=2)
    config, processor = hf.AutoConfig.from_pretrained(base), hf.AutoProcessor.from_pretrained(base)
    config.num_labels = labels
    if pads_with_end:
        config.pad_token_id = config.eos_token_id
    model = hf.AutoModelForSequenceClassification.from_config(config).eval()
    randomise(model)
    model.save_pretrained(folder / "model")
    processor.save_pretrained(folder / "model")
    return folder / "model", model, processor


def cross_encoder(base, folder, **settings):
    """Return the folder of a sentence-transformers `CrossEncoder` of `base`, and the model loaded from it."""
    from sentence_transformers import CrossEncoder

    torch.manual_seed(0)
    CrossEncoder(base and str(base), device="cpu", **settings).save_pretrained(
        str(folder), create_model_card=False
    )
    return folder, CrossEncoder(str(folder), device="cpu")
