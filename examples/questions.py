"""A score, a lens, an attention map and a steered answer. Run: python examples/questions.py"""

from pathlib import Path
from textwrap import fill

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from transformers import AutoTokenizer

import vlmtap

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTOS = {path.stem: path for path in sorted((Path(__file__).parent / "photos").glob("*.jpg"))}
WORK = Path("build/questions")


def panels(count: int, size: float = 3) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(size * count, size + 0.8), layout="constrained")
    return figure, figure.subplots(1, count)


def show(axes, photo: str, title: str) -> None:
    """The model sees each photo stretched to a square."""
    with Image.open(PHOTOS[photo]) as image:
        axes.imshow(image, extent=(0, 1, 1, 0))
    axes.set_title(fill(title, 40), fontsize=10)
    axes.set_axis_off()


def score(engine) -> Figure:
    tap = 'p=final:last+logits+cols[" Yes"," No"]+softmax'
    records = engine.map(PHOTOS.values(), prompt="Is there an animal? Answer yes or no.", taps=[tap])
    figure, row = panels(len(PHOTOS), 2.2)
    for axes, photo, record in zip(row, PHOTOS, records, strict=True):
        show(axes, photo, f"P(yes) = {record.features['p'][0]:.2f}")
    return figure


def lens(engine, photo: str = "astronaut", layers: tuple[int, ...] = (28, 29)) -> Figure:
    taps = [f"at_{layer}=layer.{layer}:image+norm+logits+top1" for layer in layers]
    record, tokenizer = engine.extract(PHOTOS[photo], taps=taps), AutoTokenizer.from_pretrained(MODEL)
    figure, row = panels(len(layers), 5.5)
    for axes, layer in zip(row, layers, strict=True):
        show(axes, photo, f"The top word at layer {layer}")
        places = record.patches[f"at_{layer}"][:, 2:]
        centres = (places + 0.5) / (places.amax(0) + 1)
        for (y, x), token in zip(centres.tolist(), record.indices[f"at_{layer}"].tolist(), strict=True):
            word, box = tokenizer.decode(token).strip()[:10], {"color": "white", "alpha": 0.7, "pad": 1}
            axes.text(x, y, word, ha="center", fontsize=8, bbox=box, parse_math=False)
    return figure


def attention(engine, photo: str = "astronaut") -> Figure:
    openings = ["The colour of her hair is", "The colour of her suit is", "The colour of the helmet is"]
    figure, row = panels(len(openings))
    for axes, opening in zip(row, openings, strict=True):
        record = engine.extract(
            PHOTOS[photo], prefill=opening, taps=["layer.18,20,22,24.attention[last]:image"]
        )
        looked = sum(record.grid(name).mean(0) for name in record.features)
        show(axes, photo, f"{opening}…")
        axes.imshow(looked, extent=(0, 1, 1, 0), cmap="inferno", alpha=0.65, interpolation="bilinear")
    return figure


def steering(engine, photo: str = "coffee", towards: str = "cat") -> Figure:
    here, there = engine.map([PHOTOS[photo], PHOTOS[towards]], taps=["h=layer.8:image:mean"])
    tensors, strengths = {"d": there.features["h"] - here.features["h"]}, (0, 0.5, 1)
    figure, row = panels(len(strengths))
    for axes, strength in zip(row, strengths, strict=True):
        edits = [f"layer.8:image+add[d,{strength}]"]
        record = engine.extract(
            PHOTOS[photo], prompt="Describe it briefly.", max_new_tokens=16, edits=edits, tensors=tensors
        )
        show(axes, photo, f"{towards} at {strength}: {record.output_text.strip()}")
    return figure


def main() -> None:
    WORK.mkdir(parents=True, exist_ok=True)
    with vlmtap.load(MODEL, processor_args={"do_image_splitting": False}) as engine:
        for ask in (score, lens, attention, steering):
            ask(engine).savefig(picture := WORK / f"{ask.__name__}.jpg")
            print(f"Drew {picture}")


if __name__ == "__main__":
    main()
