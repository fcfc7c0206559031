"""Finding checkpoints, refusing wrong ones, and the cache."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.actors.checkpoints import builders, cases
from vlmtap.actors.checkpoints.resolve import resolve_checkpoint
from vlmtap.errors import UsageError
from vlmtap.types.settings import ModelSettings


def resolve(**settings):
    return resolve_checkpoint(ModelSettings(**settings))


def refused(cause, **settings):
    with pytest.raises(UsageError, match=cause) as caught:
        resolve(**settings)
    assert "\n" not in str(caught.value)


def edit_config(settings, **changes):
    path = Path(settings["model"], "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_plain_folder_loads_as_it_is(tmp_path, cache, monkeypatch):
    folder = builders.language_model(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    checkpoint = resolve(model="model")
    checkpoint.materialise()
    assert (checkpoint.path, checkpoint.revision) == (str(folder), None)
    assert not cache.exists()


def test_identity_follows_the_contents(tmp_path):
    settings, _ = cases.joined(tmp_path)
    first = resolve(**settings)
    Path(settings["model"], "model.safetensors").touch()
    assert resolve(**settings).identity == first.identity
    torch.save(builders.projector_weights(linear=True, seed=9), settings["projector"])
    for folder in (settings["model"], settings["vision_tower"]):
        path = Path(folder, "model.safetensors")
        save_file({name: tensor + 1 for name, tensor in load_file(path).items()}, path)
    second = resolve(**settings).identity
    assert {key for key in second if second[key] != first.identity[key]} == {
        "revision",
        "vision_tower",
        "projector",
    }
    with pytest.raises(UsageError, match="differs from the file"):
        first.materialise()


def test_wrong_names_are_refused(tmp_path):
    refused("is not a folder", model=str(tmp_path / "absent"))
    refused("has no config.json", model=str(tmp_path))
    refused("neither a folder nor on the hub", model="not a/valid/name")
    (tmp_path / "config.json").write_text("{")
    refused("has no revisions", model=str(tmp_path), revision="main")
    refused("not valid JSON", model=str(tmp_path))


def test_remote_code_needs_permission(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "novel", "auto_map": {"AutoConfig": "a.B"}}')
    refused("--trust-remote-code", model=str(tmp_path))
    assert resolve(model=str(tmp_path), trust_remote_code=True).path == str(tmp_path)


def test_what_does_not_convert_exactly_is_refused_by_name(tmp_path):
    settings, _ = cases.original_llava(tmp_path, anyres=True)
    original = json.loads((tmp_path / "model/config.json").read_text())
    for key, value in {
        "mm_projector_type": "mlp3x_gelu",
        "image_aspect_ratio": "anyres_max_9",
        "mm_patch_merge_type": "flat",
        "mm_vision_select_feature": "cls_patch",
        "mm_vision_tower": str(tmp_path / "moved"),
    }.items():
        edit_config(settings, **original | {key: value})
        refused(f"{key}='{value}'", **settings)
    assert resolve(**settings, vision_tower=str(tmp_path / "tower")).conversion


def test_internvl_with_the_old_pixel_shuffle_is_refused(tmp_path):
    settings, _ = cases.original_internvl(tmp_path)
    edit_config(settings, ps_version="v1")
    refused("ps_version='v1'", **settings)


def test_wrong_projectors_are_refused(tmp_path):
    settings, _ = cases.joined(tmp_path)
    refused("needs --projector", **settings | {"projector": None})
    refused("needs a LLaVA", **settings | {"vision_tower": None})
    refused("is not a file", **settings | {"projector": str(tmp_path / "absent.bin")})
    refused("CLIP or SigLIP", **settings | {"vision_tower": settings["model"]})
    for cause, content in {
        r"is \[128, 32\], and must be \[128, 64\]": builders.projector_weights(features=32),
        "holds 'model.mm_projector.4.weight'": {"model.mm_projector.4.weight": torch.zeros(1)},
        "more than named tensors": {"weight": Fraction(1, 3)},
        "missing": {},
    }.items():
        torch.save(content, settings["projector"])
        refused(cause, **settings)
    for content in (b"", b"plain text, not weights"):
        Path(settings["projector"]).write_bytes(content)
        refused("is damaged", **settings)


def test_another_node_fills_its_own_cache_once(tmp_path, cache):
    settings, _ = cases.original_llava(tmp_path)
    checkpoint = pickle.loads(pickle.dumps(resolve(**settings)))
    assert not list(cache.rglob("*.safetensors"))
    shutil.rmtree(cache)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: checkpoint.materialise(), range(3)))
    written = {path: path.stat().st_ino for path in Path(checkpoint.path).iterdir()}
    assert Path(checkpoint.path, "model.safetensors.index.json") in written
    resolve(**settings).materialise()
    assert {path: path.stat().st_ino for path in Path(checkpoint.path).iterdir()} == written


def test_a_failed_conversion_leaves_no_weights(tmp_path, cache):
    settings, _ = cases.original_llava(tmp_path)
    checkpoint = resolve(**settings)
    shard = tmp_path / "model/pytorch_model-1.bin"
    whole = shard.read_bytes()
    shard.write_bytes(whole[:1000])
    with pytest.raises(UsageError, match="is damaged"):
        checkpoint.materialise()
    assert not list(cache.rglob("model*"))
    shard.write_bytes(whole)
    checkpoint.materialise()
    assert list(cache.rglob("*.safetensors"))


def test_unchanged_shards_are_linked(tmp_path):
    settings, _ = cases.tarsier(tmp_path)
    checkpoint = resolve(**settings)
    checkpoint.materialise()
    [shard] = Path(checkpoint.path).glob("*.safetensors")
    assert shard.readlink() == tmp_path / "model/model.safetensors"
