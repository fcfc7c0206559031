import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import save_file

from tests.corpus.corpora import SLOT, read, write
from tests.tiny import build, picture
from vlmtap.actors.planning.plan import plan_engine
from vlmtap.actors.preprocess.prompt_processor import PromptProcessor
from vlmtap.store import Manifest
from vlmtap.store.write.encoding import PendingRows
from vlmtap.types.messages import build_prompt
from vlmtap.types.record import Column, Record
from vlmtap.types.request import Request
from vlmtap.types.settings import EngineSettings, PromptSettings

VALUES = torch.arange(18, dtype=torch.float32).reshape(6, 3) / 7


@pytest.mark.parametrize(
    "column",
    [
        pa.array([VALUES.tolist()]),
        pa.array([VALUES.tolist()], pa.list_(pa.list_(pa.float32(), 3))),
        pa.FixedShapeTensorArray.from_numpy_ndarray(VALUES.numpy().reshape(1, 6, 3)),
    ],
    ids=["doubles", "fixed width", "tensor"],
)
def test_a_parquet_column(tmp_path, column):
    pq.write_table(pa.table({"id": ["a"], "clip": column}), tmp_path / "t.parquet")
    requests, _ = read(tmp_path / "t.parquet", embeddings_column="clip", embeddings_stage="before_projector")
    (embeddings,) = requests["a"].images
    assert (embeddings.values.dtype, embeddings.stage) == (torch.float32, "before_projector")
    assert torch.equal(embeddings.values, VALUES)


def shard_of(record, manifest):
    rows = PendingRows(manifest)
    rows.add(record)
    return rows.table()


def test_files_and_lists_in_a_manifest(tmp_path):
    np.save(tmp_path / "a.npy", VALUES.numpy())
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    save_file({"x": VALUES.bfloat16()}, tmp_path / "a.safetensors")
    torch.save(VALUES, tmp_path / "a.pt")
    good = {"npy": "a.npy", "safetensors": "a.safetensors", "list": VALUES.tolist()}
    bad = {
        "pickled": "pickled.npy",
        "pt": "a.pt",
        "ragged": [[1.0], [1.0, 2.0]],
        "flat": [1.0],
        "gap": [[None]],
    }
    rows = [{"id": name, "image_embeds": value} for name, value in (good | bad).items()]
    requests, failures = read(write(tmp_path, {"m.json": json.dumps(rows)}))
    assert set(failures) == set(bad)
    for name, expected in {"npy": VALUES, "safetensors": VALUES.bfloat16(), "list": VALUES}.items():
        torch.testing.assert_close(requests[name].images[0].values, expected, rtol=0, atol=0)


def test_a_store_feeds_its_image_embeds_back(tmp_path):
    column = Column("image_embeds_all", "image_embeds:all", 3, "bfloat16", one_row=False, per_token=False)
    manifest = Manifest({}, (column,), pa.struct({"label": pa.int64(), "answer": pa.string()}))
    patches = [[0, 0, row, place] for row in range(2) for place in range(2)] + [[1, 0, 0, 0], [1, 0, 0, 1]]
    record = Record(
        id="a",
        columns={column.name: column},
        features={column.name: VALUES.bfloat16()},
        positions={column.name: torch.arange(6, dtype=torch.int32)},
        patches={column.name: torch.tensor(patches, dtype=torch.int32)},
        prompt_token_ids=[1],
        output_token_ids=[],
        output_text="",
        meta={"label": 3, "answer": "Yes"},
    )
    pq.write_table(shard_of(record, manifest), tmp_path / "part-0.parquet")
    write(tmp_path, {"_vlmtap.json": manifest.to_json()})

    request = read(tmp_path)[0]["a"]
    assert request.meta == record.meta
    assert [message.content[:2] for message in request.prompt] == [(SLOT, SLOT)]
    assert [(image.grid, image.stage) for image in request.images] == [
        ((2, 2), "after_projector"),
        ((1, 2), "after_projector"),
    ]
    assert torch.equal(torch.cat([image.values for image in request.images]), VALUES.bfloat16())


@pytest.mark.parametrize(
    ("family", "processor_args"),
    [
        ("idefics3", {}),
        ("idefics3", {"do_image_splitting": False}),
        *((family, {}) for family in ("llava", "llava_next", "internvl_hf", "qwen2_vl")),
    ],
)
def test_stored_embeddings_get_the_prompt_that_their_pixels_had(tmp_path, family, processor_args):
    settings = EngineSettings(model=str(build(family, tmp_path / "model")), processor_args=processor_args)
    plan = plan_engine(settings, None, False, gpu=False)
    prompt_processor = PromptProcessor(plan)
    images = (picture(230, 70), picture(70, 168), picture(120, 120))
    layout = prompt_processor.prepare(
        Request("a", build_prompt(PromptSettings(), len(images)), images)
    ).layout

    (tap,) = plan.info.catalog.bind(["e=image_embeds"])
    patches = [
        [number, *patch]
        for number, image in enumerate(layout.images)
        for patch in image.patches["image_embeds"].tolist()
    ]
    rows = (
        torch.zeros(len(patches), tap.column.width),
        torch.arange(len(patches)).int(),
        torch.tensor(patches).int(),
    )
    record = Record("a", {}, *({"e": part} for part in rows), layout.token_ids, [], "")
    manifest, store = Manifest({}, (tap.column,)), tmp_path / "store"
    write(store, {"_vlmtap.json": manifest.to_json()})
    pq.write_table(shard_of(record, manifest), store / "part-0.parquet")
    assert prompt_processor.prepare(read(store)[0]["a"]).layout.token_ids == layout.token_ids
