"""How well a linear probe reads a digit from each layer. Run: python examples/linear_probe.py [IMAGES]

The digits are scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and
C. Kaynak, from the UCI Machine Learning Repository.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import vlmtap

WORK = Path("build/linear_probe")
TAPS = ["image=layer.*:image:mean", "last=layer.*:last"]
DIGITS = load_digits()


def save_digits(images: Path, count: int) -> None:
    """Dark on white, each named by its number in the dataset."""
    images.mkdir(parents=True, exist_ok=True)
    for number, ink in enumerate(DIGITS.images[:count]):
        grey = (255 - ink * 255 / 16).astype(np.uint8)
        Image.fromarray(grey).resize((256, 256), Image.Resampling.BICUBIC).save(images / f"{number:04}.png")


def accuracy(vectors: np.ndarray, numbers: list[int]) -> float:
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    return cross_val_score(probe, vectors, DIGITS.target[numbers], cv=5).mean()


def sweep(features: Path) -> tuple[dict[str, dict[int, float]], float]:
    """Accuracy by tap and layer, and that of the same probe on the pixels."""
    store = vlmtap.open(features)
    curves: dict[str, dict[int, float]] = {}
    for column in store.columns:
        ids, vectors = store.matrix(column)
        tap, layer = column.split("_")
        numbers = [int(Path(name).stem) for name in ids]
        curves.setdefault(tap, {})[int(layer)] = accuracy(vectors.numpy(), numbers)
    return curves, accuracy(DIGITS.data[numbers], numbers)


def draw(curves: dict[str, dict[int, float]], on_pixels: float, picture: Path) -> None:
    labels = {"image": "mean of the image tokens", "last": "last prompt token"}
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for tap, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), marker=".", label=labels[tap])
    axes.axhline(on_pixels, color="grey", linestyle="--", label="the 64 pixels")
    axes.set(xlabel="decoder layer", ylabel="accuracy, 5-fold cross-validation")
    axes.legend()
    figure.savefig(picture)


def main(count: int) -> None:
    folder = WORK / str(count)
    images, features, picture = folder / "images", folder / "features", WORK / "linear_probe.png"
    save_digits(images, count)
    vlmtap.extract(
        images,
        features,
        model="HuggingFaceTB/SmolVLM-256M-Instruct",
        processor_args={"do_image_splitting": False},
        prompt="Which digit is this?",
        taps=TAPS,
    )
    curves, on_pixels = sweep(features)
    for tap, curve in curves.items():
        best = max(curve, key=curve.__getitem__)
        print(f"{tap}: {curve[best]:.1%} at layer {best}, against {on_pixels:.1%} on the pixels")
    draw(curves, on_pixels, picture)
    print(f"Drew {picture}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200)
