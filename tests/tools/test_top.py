import numpy as np
import pytest
import torch
from PIL import Image

import vlmtap
from tests.store.stores import RECORDS, write, write_mixed
from tests.tiny import build
from vlmtap.actors.planning.plan import plan_engine
from vlmtap.actors.preprocess.prompt_processor import PromptProcessor
from vlmtap.cli import main
from vlmtap.errors import UsageError
from vlmtap.store import Manifest
from vlmtap.store.read import top_examples
from vlmtap.types.record import Column, Record
from vlmtap.types.request_builder import make_request
from vlmtap.types.settings import EngineSettings, FrameSettings, PromptSettings


def listed(examples):
    return list(zip(examples.ids, examples.positions.tolist(), examples.values.tolist(), strict=True))


@pytest.mark.parametrize("name", ["pooled", "tokens"])
@pytest.mark.parametrize("latents", [None, [3, 0]])
def test_the_strongest_ids_are_those_of_a_full_sort(tmp_path, monkeypatch, name, latents):
    monkeypatch.setattr(top_examples, "_FEWEST_TO_MERGE", 3)
    found = vlmtap.open(write_mixed(tmp_path)).top_examples(name, latents=latents, k=5)
    assert list(found) == (latents or [0, 1, 2, 3])
    for latent, examples in found.items():
        best = []
        for record in (record for record in RECORDS.values() if record.features["pooled"] is not None):
            value, row = record.features[name].view(-1, 4)[:, latent].max(0)
            best.append((record.id, int(row) + 2 if name == "tokens" else -1, float(value)))
        assert listed(examples) == sorted(best, key=lambda one: (-one[2], one[0]))[:5]


def test_a_top_k_tap_is_read_by_its_indices(tmp_path):
    column = Column("z", "layer.1:all+top2", 2, "float32", one_row=False, per_token=True)
    rows = {"a": ([[5, 1], [7, 0]], [[900, 4], [900, 6]]), "b": ([[9, 2], [3, 2]], [[4, 900], [1, 900]])}
    places = ({"z": torch.tensor([3, 8]).int()}, {"z": torch.zeros(2, 4).int()})
    records = [
        Record(x, {}, {"z": torch.tensor(v).float()}, *places, [1], [], "", {}, {"z": torch.tensor(i).int()})
        for x, (v, i) in rows.items()
    ]
    store = vlmtap.open(write(tmp_path, Manifest({}, (column,)), [records]))
    found = {latent: listed(one) for latent, one in store.top_examples(latents=[900, 4, 6]).items()}
    assert found == {900: [("a", 8, 7), ("b", 3, 2)], 4: [("b", 3, 9), ("a", 3, 1)], 6: []}
    assert list(store.top_examples()) == [1, 4, 900]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"latents": [4]}, "0 to 3, not 4"), ({"latents": [-1]}, "from 0"), ({"k": 0}, "at least 1")],
)
def test_wrong_arguments_are_refused(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        vlmtap.open(write_mixed(tmp_path)).top_examples("tokens", **options)


@pytest.mark.parametrize(
    ("family", "name"),
    [("llava", "a.png"), ("idefics3", "a.png"), ("qwen3_vl", "a.png"), ("llava", "a.pdf#page=1")],
)
def test_the_sheet_lights_the_patch_that_the_model_saw(tmp_path, capsys, family, name):
    """The models crop, tile and stretch. The latent fires where the processor's own pixels are reddest."""
    settings = EngineSettings(model=str(build(family, tmp_path / "model", layers=1)), dtype="float32")
    plan = plan_engine(settings, None, generate=False, gpu=False)
    pixels = np.full((300, 500, 3), (0, 0, 255), np.uint8)
    pixels[:150, 250:] = (255, 0, 0)
    Image.fromarray(pixels).save(tmp_path / name.partition("#")[0])
    prepared = PromptProcessor(plan).prepare(make_request("a", [pixels], PromptSettings(), FrameSettings()))
    positions = torch.from_numpy(prepared.layout.image_positions).int()
    patches = torch.from_numpy(prepared.layout.patches("tokens"))[positions]
    tiles, grid = prepared.images[0].inputs["pixel_values"], (patches[:, 2:].amax(0) + 1).tolist()
    tiles = tiles if tiles.ndim == 4 else torch.from_numpy(pixels).permute(2, 0, 1)[None].float()
    redness = torch.nn.functional.adaptive_avg_pool2d(tiles[:, :1], grid)[:, 0][(*patches[:, 1:].T,)]
    values = torch.zeros(len(positions), 2)
    values[redness.argmax(), 1] = 3
    record = Record(name, {}, {"z": values}, {"z": positions}, {"z": patches}, [1], [], "")
    column = Column("z", "layer.0:image", 2, "float32", one_row=False, per_token=True)
    store = write(tmp_path / "store", Manifest(plan.info.identity, (column,)), [[record]])

    sheet = tmp_path / "sheet.png"
    assert main(["top", str(store), "--latent=1", f"--sheet={sheet}", f"--image-root={tmp_path}"]) == 0
    assert capsys.readouterr().out.split()[4:] == ["1", "3", str(int(positions[redness.argmax()])), name]
    red, green, blue = np.asarray(Image.open(sheet)).transpose(2, 0, 1)
    lit_red, lit_blue = (red > 200) & (green < 50) & (blue < 50), (blue > 200) & (green < 50)
    assert 0 < lit_red.sum() <= 192**2 / (grid[0] * grid[1]) and not lit_blue.any()
    assert main(["top", str(store), "--latent=0"]) == 2 and "fires in no" in capsys.readouterr().err
