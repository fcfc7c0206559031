"""A check of `vlmtap.stream` that the tests of `load` and of the service share."""

from itertools import islice

import PIL.Image
import torch

import vlmtap
from tests.engine.harness import TOLERANCE, ask
from tests.tiny import picture

TAP = "rows=layer.1:all"


def assert_streams_transformers_rows(engine, expected, folder):
    """A stream that is resumed midway gives each of the reference's rows once, and counts a damaged file."""
    wanted = {}
    for number in range(3):
        pixels = picture(90, 60 + 30 * number, seed=number)
        PIL.Image.fromarray(pixels).save(folder / f"{number}.png")
        wanted[f"{number}.png"] = expected(ask([TAP], pixels, prompt="Why?")).features["rows"]
    (folder / "damaged.png").write_bytes((folder / "0.png").read_bytes()[:100])

    first, second = (vlmtap.stream(folder, engine, tap=TAP, prompt="Why?", batch_size=16) for _ in range(2))
    batches = list(islice(first, 2))
    second.load_state_dict(first.state_dict())
    batches += second

    features, positions = (torch.cat([batch[key] for batch in batches]) for key in ("features", "positions"))
    for name, rows in wanted.items():
        own = torch.tensor([row_id == name for batch in batches for row_id in batch["ids"]])
        assert sorted(positions[own].tolist()) == list(range(len(rows)))
        assert (features[own] - rows[positions[own]]).norm() <= TOLERANCE * rows.norm()
    assert second.failed == 1
