"""The benchmark's models and images."""

import random
from pathlib import Path

import PIL.Image
import torch
import transformers as hf

from benchmarks.speed.workloads import Model
from tests.tiny import randomise

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTOS = Path(__file__).parents[2] / "examples" / "photos"
_TEMPLATE = (
    "{% for message in messages %}USER: {% for part in message['content'] %}"
    "{{ '<image>\n' if part['type'] == 'image' else part['text'] }}{% endfor %}{% endfor %} ASSISTANT:"
)


def smolvlm(dtype: str) -> Model:
    layers = hf.AutoConfig.from_pretrained(SMOLVLM).text_config.num_hidden_layers
    return Model("SmolVLM-256M", SMOLVLM, dtype, 1, layers, {"do_image_splitting": False})


def llava(dtype: str, ranks: int, folder: Path) -> Model:
    """Random weights in LLaVA-1.5-7B's proportions: the decoder does about 19 times the tower's work."""
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOLVLM)
    tower = hf.CLIPVisionConfig(
        hidden_size=384, intermediate_size=1536, num_hidden_layers=6, num_attention_heads=6
    )
    tower.image_size, tower.patch_size = 336, 14
    decoder = hf.LlamaConfig(
        hidden_size=1024, intermediate_size=2752, num_hidden_layers=16, num_attention_heads=8
    )
    decoder.vocab_size = len(tokenizer)
    image_token = tokenizer.convert_tokens_to_ids("<image>")
    model = hf.LlavaForConditionalGeneration(
        hf.LlavaConfig(vision_config=tower, text_config=decoder, image_token_index=image_token)
    )
    randomise(model)
    model.to(getattr(torch, dtype)).save_pretrained(folder, save_original_format=True)
    _restore_tower_names(folder / "model.safetensors")
    hf.LlavaProcessor(
        hf.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336}),
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_TEMPLATE,
    ).save_pretrained(folder)
    return Model("LLaVA, random", str(folder), dtype, ranks, decoder.num_hidden_layers, {})


def _restore_tower_names(file: Path) -> None:
    """Plain vLLM loads a tower only under the names that transformers 4 gave it."""
    from safetensors.torch import load_file, save_file

    weights = {
        name.replace("vision_tower.", "vision_tower.vision_model."): weight.clone()
        for name, weight in load_file(file).items()
    }
    save_file(weights, file, {"format": "pt"})


def fresh_images(folder: Path, count: int, size: tuple[int, int] = (640, 480)) -> Path:
    """Crops of the example photos, different in every folder, so that no cache has seen them."""
    folder.mkdir()
    rng = random.Random(folder.name)
    photos = [PIL.Image.open(file).convert("RGB") for file in sorted(PHOTOS.glob("*.jpg"))]
    for n in range(count):
        photo = photos[n % len(photos)]
        left, top, right, bottom = (rng.uniform(0, 0.15) * side for side in photo.size * 2)
        box = (left, top, photo.width - right, photo.height - bottom)
        photo.resize(size, PIL.Image.Resampling.BILINEAR, box).save(folder / f"{n:05}.jpg", quality=90)
    return folder
