"""Each example's work after extraction, on features that have a known answer."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from tests.store.stores import write_features

pytest.importorskip("matplotlib")
pytest.importorskip("sklearn")

EXAMPLES = Path(__file__).parents[3] / "examples"


def load(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


def assert_drawn(picture):
    assert np.asarray(Image.open(picture).convert("L")).std() > 5


def test_image_search(tmp_path):
    example, images = load("image_search"), tmp_path / "images"
    example.cut_crops(images)
    features = {
        str(path.relative_to(images)): {"x": torch.tensor([1.0, path.stem[:3] == "cat"])}
        for path in images.glob("*/c*.jpg")
    }
    results = example.search(write_features(tmp_path / "store", features), count=4)
    assert list(results) == ["whole/cat.jpg", "whole/coffee.jpg"]
    assert {name for name, _ in results["whole/cat.jpg"]} == {f"crops/cat-{n}.jpg" for n in range(4)}
    example.draw(results, images, tmp_path / "out.png")
    assert_drawn(tmp_path / "out.png")


def test_linear_probe(tmp_path):
    example = load("linear_probe")
    example.save_digits(tmp_path / "images", 2)
    assert sorted(path.name for path in (tmp_path / "images").iterdir()) == ["0000.png", "0001.png"]
    features = {
        f"{number:04}.png": {"image_0": torch.ones(2), "image_1": torch.eye(2)[digit]}
        for number, digit in enumerate(example.DIGITS.target[:70])
        if digit < 2
    }
    curves, on_pixels = example.sweep(write_features(tmp_path / "store", features))
    assert curves["image"][0] < 0.7 and curves["image"][1] == 1 and on_pixels > 0.9
    example.draw(curves, on_pixels, tmp_path / "out.png")
    assert_drawn(tmp_path / "out.png")


def test_sparse_autoencoder(tmp_path):
    example = load("sparse_autoencoder")
    patches = torch.tensor([[0, 0, y, x] for y in range(4) for x in range(4)], dtype=torch.int32)
    features = {"cat.jpg": {"patches": torch.eye(16).bfloat16()}}
    store = write_features(tmp_path / "store", features, patches=patches)
    model, unexplained = example.train(store)
    assert unexplained[-1] < 0.6 * unexplained[0]
    example.draw(model, unexplained, store, tmp_path / "out.png")
    assert_drawn(tmp_path / "out.png")
