"""Ray Data, Serve, a real engine and a real store together."""

import io
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import uuid
from dataclasses import replace
from pathlib import Path

import PIL.Image
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import torch
from safetensors.torch import save_file

import vlmtap
from tests.engine.harness import TOLERANCE, ask, assert_same, reference_for
from tests.engine.processes import starting_engines
from tests.store.test_released import FORMAT_1
from tests.tiny import build, picture
from vlmtap.actors.planning.plan import plan_engine
from vlmtap.deployments.app import build_engine, wait_until_deployed
from vlmtap.deployments.cluster import connect
from vlmtap.jobs.engines import own_engines
from vlmtap.types.settings import EngineSettings
from vlmtap.verify import Reference

pytestmark = pytest.mark.engine

ROOT = Path(__file__).parents[2]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOKENS = ("last", "last_step", "prompt", "image", "text", "generated", "all")
TAPS = [
    f"{point}:{tokens}"
    for point in ("embed", "layer.1", "final", "layer.2.mlp_act")
    for tokens in (*TOKENS, "all:mean", "image:max", "text:mean+l2")
]
TAPS += [
    "heads=layer.1.z:image/3,7,-1+heads[3,0]",
    'word=final:match["Why"]/0',
    "centre=layer.1:box[0.4,0.4,0.6,0.6]",
    "each=layer.1.attention[-3..,each]:image/..5",
    "tower=vision.1.attention[cls]:patches/..9",
]


def encoded(pixels):
    buffer = io.BytesIO()
    PIL.Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def bind(model, taps):
    return plan_engine(EngineSettings(model=model, dtype="float32"), taps, True, gpu=False).info.catalog.bind(
        taps
    )


def as_record(row, like):
    """A row of `transform`, in the form of the stored record `like`."""

    def tensors(column, stored):
        cells = {name: row[column.format(name)] for name in stored}
        return {
            name: cell if cell is None else torch.tensor(cell).reshape(stored[name].shape)
            for name, cell in cells.items()
        }

    plain = {name: row[name] for name in ("prompt_token_ids", "output_token_ids", "output_text")}
    features, positions = tensors("{}", like.features), tensors("_positions_{}", like.positions)
    return replace(like, features=features, positions=positions, **plain)


def test_a_dataset_through_two_ranks_into_s3_and_through_the_examples_stage(tmp_path, s3_url):
    model = str(build("llava", tmp_path / "model"))
    rows = {str(n): (picture(60 + 90 * n, 200, n), "Why? " * (1 + 6 * n)) for n in range(4)}
    rows["again"] = rows["0"]
    table = pa.table(
        {
            "id": [*rows, "broken"],
            "image": [*(encoded(pixels) for pixels, _ in rows.values()), b"<html>"],
            "prompt": [*(prompt for _, prompt in rows.values()), "?"],
            "split": ["test", *["train"] * len(rows)],
        }
    )
    settings = {"tensor_parallel": 2, "max_new_tokens": 3, "engine_args": {"max_num_batched_tokens": 256}}
    with connect(new=True):
        first, second = (
            vlmtap.extract(
                ray.data.from_arrow(table.slice(0, count)), s3_url, model=model, taps=TAPS, **settings
            )
            for count in (6, 5)
        )
        pq.write_table(table, tmp_path / "in.parquet")
        pipeline = runpy.run_path(str(ROOT / "examples" / "ray_pipeline.py"))["run"]
        pipeline(tmp_path / "in.parquet", tmp_path / "out", model=model, taps=TAPS, **settings)
    assert (first.stored, first.failed, second.stored, second.skipped) == (5, 1, 0, 5)

    store, taps = vlmtap.open(s3_url), bind(model, TAPS)
    assert sorted(store.ids()) == sorted(rows)
    assert [(failure.id, failure.stage) for failure in store.errors()] == [("broken", "decode")]
    for id, (pixels, prompt) in rows.items():
        request = ask(TAPS, pixels, prompt=prompt, id=id, max_new_tokens=3)
        assert_same(store[id], reference_for(model).extract(request, taps))

    piped = {row["id"]: row for row in pq.read_table(tmp_path / "out").to_pylist()}
    assert piped.pop("broken")["error"] == f"decode: {next(iter(store.errors())).cause}"
    assert sorted(piped) == ["1", "2", "3", "again"]
    for id, row in piped.items():
        assert (row["prompt"], row["error"], row["output_text"]) == (rows[id][1], None, store[id].output_text)
        assert_same(as_record(row, store[id]), store[id])


def test_the_readmes_first_command(tmp_path):
    command = re.search(r"uv run (vlmtap extract .*?[^\\])\n", (ROOT / "README.md").read_text(), re.S)
    _, verb, source, output, *flags = shlex.split(command[1].replace("\\\n", ""))
    taps = ["final:last", "final:last_step"]
    flags += ["--dtype", "float32", "--max-new-tokens", "4", "--tap", taps[0], "--tap", taps[1]]
    (tmp_path / "jobs").mkdir()  # A user's own package of this name must not shadow vlmtap's.
    (tmp_path / "jobs" / "__init__.py").write_text("raise ImportError('the wrong jobs')")
    mark = uuid.uuid4().hex
    done = subprocess.run(
        [Path(sys.executable).with_name("vlmtap"), verb, ROOT / source, output, *flags],
        cwd=tmp_path,
        env=os.environ | {"RAY_ADDRESS": "local", "STARTED_BY": mark},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "INFO" not in done.stdout + done.stderr
    left = [
        p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("STARTED_BY") == mark
    ]
    assert not left

    store = vlmtap.open(str(tmp_path / output))
    reference = Reference(SMOLVLM, "float32", store.settings["processor_args"])
    assert len(store) == len(list((ROOT / source).glob("*.jpg"))) > 0
    for record in store:
        request = ask(
            taps, (ROOT / source / record.id).read_bytes(), prompt=store.settings["prompt"], max_new_tokens=4
        )
        expected = reference.extract(request, bind(SMOLVLM, taps))
        assert record.output_token_ids == expected.output_token_ids
        for name, feature in expected.features.items():
            assert torch.cosine_similarity(record.features[name], feature, dim=0) >= 0.9999


def interventions(folder):
    """Return an autoencoder for SmolVLM, the taps and edits of a job that uses it, and that job's rows."""
    noise = torch.randn(40, 576, generator=torch.Generator().manual_seed(0)) / 24
    encoder, decoder, plane, rows, bias = (part.clone() for part in noise.split([16, 16, 2, 5, 1]))
    folder.mkdir()
    weights = {"W_enc": encoder.T.contiguous(), "b_enc": torch.zeros(16), "W_dec": decoder, "b_dec": bias[0]}
    save_file(weights, folder / "sae_weights.safetensors")
    (folder / "cfg.json").write_text("{}")
    edits = [
        "layer.1:image/..5+add[ROWS,9]",
        "layer.2.z+heads[2,5]+scale[0]",
        'layer.3:match["animal"]+clamp[sae,4,8]',
        "layer.4+ablate[PLANE]",
        "layer.5..9.attention[text]:box[0,0,1,0.5]+block",
    ]
    taps = ["last=final:last", "each=layer.6.attention[-2..,each]:image"]
    photos = [
        {"id": name, "image": (ROOT / "examples" / "photos" / name).read_bytes(), "prompt": "Which animal?"}
        for name in ("cat.jpg", "coffee.jpg")
    ]
    return folder, {"taps": taps, "edits": edits, "tensors": {"PLANE": plane, "ROWS": rows}}, photos


def assert_stored(record, store):
    assert record.prompt_token_ids == store[record.id].prompt_token_ids
    assert record.features.keys() == store[record.id].features.keys()
    for name, rows in record.features.items():  # SmolVLM's values reach 1,000.
        stored = store[record.id].features[name]
        assert rows.shape == stored.shape
        assert (rows - stored).abs().max() <= TOLERANCE * max(stored.abs().max(), 1)


@pytest.mark.full
def test_a_format_1_store_gains_taps_and_resumes_and_load_gives_its_rows(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "corpus")
    for name in ("cat.jpg", "coffee.jpg"):
        shutil.copy(ROOT / "examples" / "photos" / name, folder)
    output = folder / "store"
    (shard,) = output.glob("*.parquet")
    before = {path: path.read_bytes() for path in output.rglob("*.parquet")}
    taps = ["last=final:last", "rows=layer.3:text/-2.."]
    added = {"pooled": "layer.2:prompt:mean", "early": "layer.1:text/-3.."}
    new_taps = [f"{name}={tap}" for name, tap in added.items()]
    sae, editing, photos = interventions(tmp_path / "sae")
    settings = {"dtype": "float32", "processor_args": {"do_image_splitting": False}, "heads": {"sae": sae}}
    with starting_engines():
        engine = vlmtap.load(SMOLVLM, taps=taps + new_taps, **settings)
    with engine:
        assert not ray.is_initialized()
        chat = json.loads((folder / "rows.jsonl").read_text().splitlines()[0])["conversations"]
        rows = [{"id": "chat", "messages": chat}, {"id": "cat", "image": folder / "cat.jpg"}]
        rows += [{"id": "coffee", "image": folder / "coffee.jpg"}]
        records, edited = list(engine.map(rows)), list(engine.map(photos, **editing))

    # A mirror of the hub may give the same files another commit.
    manifest = json.loads((output / "_vlmtap.json").read_text())
    manifest["settings"]["revision"] = engine.info.catalog.revision
    (output / "_vlmtap.json").write_text(json.dumps(manifest))
    plan = plan_engine(EngineSettings(model=SMOLVLM, **settings), taps + new_taps, False, gpu=False)
    with connect(new=True), own_engines(build_engine(plan), "all jobs") as app:
        wait_until_deployed(app, None)
        job = {"service": app, "messages_column": "conversations", "prompt": manifest["settings"]["prompt"]}
        adding = vlmtap.extract(folder / "rows.jsonl", output, taps=new_taps, add_taps=True, **job)
        assert (adding.skipped, adding.stored, adding.failed) == (2, 2, 0)
        assert {path: path.read_bytes() for path in before} == before
        resuming = vlmtap.extract(folder / "rows.jsonl", output, taps=taps, **job)
        corpus = ray.data.from_arrow(pa.Table.from_pylist(photos))
        vlmtap.extract(corpus, tmp_path / "edited", service=app, **editing)
    assert (resuming.skipped, resuming.stored, resuming.failed) == (2, 1, 1)
    assert shard.read_bytes() == before[shard] and len(pq.read_table(output)) == 3
    store = vlmtap.open(output)
    for name in added:  # This row came after them.
        del records[-1].features[name]
    for record in records:
        assert_stored(record, store)

    store = vlmtap.open(tmp_path / "edited")
    assert len(store) == 2 and store.settings["clamped_heads"].keys() == {"sae"}
    for record in edited:
        assert_stored(record, store)
        upper, lower = store[record.id].attention("each").chunk(2, -1)
        assert lower.shape == (9, 2, 32) and lower.any() and not upper.any()
