"""Find the crops that are nearest to each photo. Run: python examples/image_search.py"""

from itertools import product
from pathlib import Path

import torch
from matplotlib.figure import Figure
from PIL import Image

import vlmtap

PHOTOS = Path(__file__).parent / "photos"
WORK = Path("build/image_search")


def cut_crops(images: Path) -> None:
    """Each photo, and its four overlapping corners."""
    for folder in ("whole", "crops"):
        (images / folder).mkdir(parents=True, exist_ok=True)
    for path in PHOTOS.glob("*.jpg"):
        with Image.open(path) as photo:
            photo.save(images / "whole" / path.name)
            for corner, (x, y) in enumerate(product((0, 0.4), repeat=2)):
                box = (x * photo.width, y * photo.height, (x + 0.6) * photo.width, (y + 0.6) * photo.height)
                photo.crop(box).save(images / "crops" / f"{path.stem}-{corner}.jpg")


def search(features: Path, count: int = 5) -> dict[str, list[tuple[str, float]]]:
    """For each whole photo, the nearest crops and their cosines."""
    ids, vectors = vlmtap.open(features).matrix()
    # Hidden states share a large common part, which would make every cosine close to 1.
    vectors = torch.nn.functional.normalize(vectors - vectors.mean(0), dim=1)
    whole = torch.tensor([name.startswith("whole/") for name in ids])
    cosines, nearest = (vectors @ vectors.T).masked_fill(whole, -torch.inf).topk(count)
    return {
        ids[query]: [
            (ids[row], float(cosine)) for row, cosine in zip(nearest[query], cosines[query], strict=True)
        ]
        for query in range(len(ids))
        if whole[query]
    }


def draw(results: dict[str, list[tuple[str, float]]], images: Path, picture: Path) -> None:
    figure = Figure(figsize=(9, 1.5 * len(results)), layout="constrained")
    grid = figure.subplots(len(results), 1 + max(map(len, results.values())), squeeze=False)
    for row, (query, hits) in zip(grid, results.items(), strict=True):
        cells = [(query, "query"), *((name, f"{cosine:.2f}") for name, cosine in hits)]
        for axes, (name, title) in zip(row, cells, strict=True):
            with Image.open(images / name) as image:
                axes.imshow(image)
            axes.set_title(title, fontsize=10)
            axes.set_axis_off()
    figure.savefig(picture)


def main() -> None:
    images, features, picture = WORK / "images", WORK / "features", WORK / "image_search.png"
    cut_crops(images)
    vlmtap.extract(
        images,
        features,
        model="HuggingFaceTB/SmolVLM-256M-Instruct",
        processor_args={"do_image_splitting": False},
        taps=["final:image:mean"],
    )
    results = search(features)
    for query, hits in results.items():
        print(f"{query}:", ", ".join(f"{name} {cosine:.2f}" for name, cosine in hits))
    draw(results, images, picture)
    print(f"Drew {picture}")


if __name__ == "__main__":
    main()
