"""Each case builds a checkpoint, and gives the settings that load it and its reference."""

from functools import partial

import torch

from tests.actors.checkpoints import builders, references
from tests.tiny import picture

QUESTION = "What is the content of this image?"
IMAGES = [picture(96, 96, seed=1), picture(201, 58, seed=2), picture(47, 130, seed=3)]


def original_llava(root, **options):
    tower = builders.tower(root / "tower")
    model = builders.original_llava(root / "model", tower, **options)
    return {"model": str(model)}, partial(references.original_llava, model, tower)


def tarsier(root, **options):
    model = builders.tarsier(root / "model", **options)
    return {"model": str(model)}, partial(references.tarsier, model)


def original_internvl(root, **options):
    model = builders.original_internvl(root / "model", **options)
    return {"model": str(model)}, partial(references.original_internvl, model)


def joined(root, kind="clip", linear=True):
    tower, model = builders.tower(root / "tower", kind), builders.language_model(root / "model")
    projector = root / "projector.pth"
    torch.save(builders.projector_weights(linear), projector)
    settings = {"model": str(model), "vision_tower": str(tower), "projector": str(projector)}
    return settings, partial(references.joined, model, tower, projector)
