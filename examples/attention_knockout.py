"""Finds the layers in which a question reads the image. Run: python examples/attention_knockout.py

It blocks the attention from some tokens to the image in a few adjacent layers, slides that window through the
decoder, and draws the probability that the model still gives to its answer.
"""

from pathlib import Path

from matplotlib.figure import Figure
from transformers import AutoTokenizer

import vlmtap

MODEL, LAYERS, WINDOW = "HuggingFaceTB/SmolVLM-256M-Instruct", 30, 9
PHOTOS = Path(__file__).parent / "photos"
QUESTIONS = {
    "cat": "What animal is this? Answer in one word.",
    "astronaut": "What colour is her suit? Answer in one word.",
}
# The queries that lose sight of the image.
BLOCKED = {"the question": "text/..-1", "the last token": "last", "both": "text"}
BEST = "best=final:last+logits+softmax+top1"
PICTURE = Path("build/attention_knockout.png")


def sweep(engine, photo: Path, question: str, answer: int, queries: str) -> list[tuple[float, int]]:
    """For the window around each layer, return the answer's probability and the most likely token."""
    windows = [f"{max(layer - WINDOW // 2, 0)}..{layer + WINDOW // 2 + 1}" for layer in range(LAYERS)]
    rows = [{"edits": [f"layer.{window}.attention[{queries}]:image+block"]} for window in windows]
    taps = [BEST, f"p=final:last+logits+softmax+cols[{answer}]"]
    records = engine.map(rows, image=photo, prompt=question, taps=taps)
    return [(record.features["p"].item(), record.indices["best"].item()) for record in records]


def draw(engine, axes, photo: Path, question: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    plain = engine.extract(photo, prompt=question, taps=[BEST])
    answer = plain.indices["best"].item()
    axes.axhline(plain.features["best"].item(), color="grey", linestyle=":", label="nothing")
    for name, queries in BLOCKED.items():
        probabilities, best = zip(*sweep(engine, photo, question, answer, queries), strict=True)
        changed = [layer for layer, token in enumerate(best) if token != answer]
        axes.plot(probabilities, label=name, marker="x", markevery=changed)
        instead = {layer: tokenizer.decode(best[layer]).strip() for layer in changed}
        print(f"{photo.stem}, with the image hidden from {name}: {instead or 'the answer stays'}")
    axes.set_title(f"{photo.name}: {question}", fontsize=10)
    axes.set(xlabel=f"The middle of {WINDOW} blocked layers", ylim=(-0.03, 1))
    axes.set_ylabel(f"P({tokenizer.decode(answer).strip()})")


def main() -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    with vlmtap.load(MODEL, processor_args={"do_image_splitting": False}) as engine:
        for axes, (photo, question) in zip(figure.subplots(1, 2), QUESTIONS.items(), strict=True):
            draw(engine, axes, PHOTOS / f"{photo}.jpg", question)
    title = "The image is hidden from (a cross marks another answer)"
    figure.legend(*axes.get_legend_handles_labels(), title=title, loc="outside lower center", ncols=4)
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE)
    print(f"Drew {PICTURE}")


if __name__ == "__main__":
    main()
