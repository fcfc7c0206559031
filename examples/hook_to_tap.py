"""A transformers hook on the final norm, and the taps that equal it. Run: python examples/hook_to_tap.py"""

import shutil
import tempfile
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import vlmtap

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTO = Path(__file__).parent / "photos" / "cat.jpg"
PROMPT = "What is the content of this image?"
NEW_TOKENS = 4


def with_a_hook() -> list[torch.Tensor]:
    """What the hook sees at each call. A hook that overwrites its value keeps only the last."""
    processor = AutoProcessor.from_pretrained(MODEL, do_image_splitting=False)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    content = [{"type": "image", "image": Image.open(PHOTO)}, {"type": "text", "text": PROMPT}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    calls = []
    model.get_decoder().norm.register_forward_hook(lambda module, args, output: calls.append(output[0]))
    model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
    return calls


def with_taps(folder: Path) -> dict[str, torch.Tensor]:
    photos, output = folder / "photos", folder / "features"
    photos.mkdir()
    shutil.copy(PHOTO, photos)
    vlmtap.extract(
        photos,
        output,
        model=MODEL,
        dtype="float32",
        processor_args={"do_image_splitting": False},
        prompt=PROMPT,
        max_new_tokens=NEW_TOKENS,
        taps=["final:prompt", "final:last", "final:generated", "final:last_step"],
    )
    return vlmtap.open(str(output))[PHOTO.name].features


def main() -> None:
    calls = with_a_hook()
    print("The hook saw:", *(list(call.shape) for call in calls))
    with tempfile.TemporaryDirectory() as folder:
        features = with_taps(Path(folder))
    for column, hooked in {
        "final_prompt": calls[0],
        "final_last": calls[0][-1],
        "final_generated": torch.cat(calls[1:]),
        "final_last_step": calls[-1][0],
    }.items():
        difference = (features[column] - hooked).abs().max()
        print(f"{column:16} {list(hooked.shape)!s:10} largest difference {difference:.0e}")
    cosine = torch.cosine_similarity(features["final_last"], features["final_last_step"], dim=0)
    print(f"final_last and final_last_step are different tokens: cosine {cosine:.2f}")


if __name__ == "__main__":
    main()
