"""An autoencoder is refused on another point than the one that its files name."""

import json
from dataclasses import replace

import pytest
import torch
import transformers as hf

from tests.taps.test_heads import LENS, SCOPE, SPARSIFY, THRESHOLD, write
from tests.tiny import build
from vlmtap.actors.families import find_family
from vlmtap.actors.planning.catalog import build_catalog
from vlmtap.actors.planning.plan import plan_engine
from vlmtap.errors import BadRequestError
from vlmtap.taps.head_points import check_head_point
from vlmtap.taps.heads import read_head
from vlmtap.taps.shapes import HeadShape
from vlmtap.types.settings import EngineSettings

GEMMA_SCOPE = SCOPE | {"threshold": THRESHOLD.abs()}


@pytest.mark.parametrize(
    ("folder", "weights", "config", "expected"),
    [
        ("sae", LENS, {"metadata": {"hook_name": "blocks.3.hook_mlp_out"}}, "blocks.3.hook_mlp_out"),
        ("sae", LENS, {"hook_name": "blocks.3.hook_resid_pre"}, "blocks.3.hook_resid_pre"),
        ("sae", LENS, {"hook_point": "blocks.3.hook_resid_pre"}, "blocks.3.hook_resid_pre"),
        ("sae", LENS, {"metadata": {"hook_name": "x", "hf_hook_name": "model.layers.3"}}, "model.layers.3"),
        ("sae", LENS, {"metadata": {"hook_name": None}}, None),
        ("run/layers.3", SPARSIFY, {"k": 2}, "layers.3"),
        ("run/layers.3.mlp/seed1", SPARSIFY, {"k": 2}, "layers.3.mlp"),
        ("run/layers.3.mlp", SPARSIFY, {"k": 2, "transcode": True}, "layers.3.mlp.input"),
        ("layers.3/renamed", SPARSIFY, {"k": 2}, None),
        ("gemma-scope-2b-pt-mlp/layer_3/width_16k/l0_71", GEMMA_SCOPE, None, "blocks.3.hook_mlp_out"),
        ("gemma-scope-2b-pt-res/embedding/width_4k/l0_6", GEMMA_SCOPE, None, "hook_embed"),
        ("saes/layer_3/width_16k/l0_71", GEMMA_SCOPE, None, "layer_3"),
        ("layers.3", {"weight": LENS["W_dec"]}, None, None),
    ],
)
def test_the_files_name_the_point(folder, weights, config, expected, tmp_path):
    (tmp_path / folder).mkdir(parents=True)
    path = write(tmp_path / folder, weights, config)
    named = read_head("h", path).shape()
    assert named.trained_on == expected
    for spelling in (f"{path}@any", f"{path}/@any", f"{path}/h.safetensors@any"):
        assert read_head("h", spelling).shape() == replace(named, trained_on=None)


def test_the_config_of_gemma_scope_2_names_the_point(tmp_path):
    path = write(tmp_path / "layer_9_width_16k", GEMMA_SCOPE)
    shape = read_head("h", path).shape()
    config = {"hf_hook_point_in": "model.layers.3.output"}
    (tmp_path / "layer_9_width_16k/config.json").write_text(json.dumps(config))
    assert read_head("h", path).shape() == replace(shape, trained_on="model.layers.3.output")


@pytest.fixture(scope="module")
def catalogs(model, tmp_path_factory):
    folders = {"llava": model, "gemma3": build("gemma3", tmp_path_factory.mktemp("gemma"), layers=2)}
    return {
        name: build_catalog(find_family(hf.AutoConfig.from_pretrained(folder)), name, None, "float32", {})
        for name, folder in folders.items()
    }


def refusals(catalog, trained_on):
    """By point, why the head is refused there, or None."""
    found = dict.fromkeys(catalog.points)
    for point in found:
        try:
            check_head_point("h", HeadShape(1, 1, "", trained_on), point, catalog.points, catalog.aliases)
        except BadRequestError as error:
            found[point] = str(error)
    return found


@pytest.mark.parametrize(
    ("family", "trained_on", "point"),
    [
        ("llava", "blocks.1.hook_resid_post", "layer.1"),
        ("llava", "blocks.1.hook_resid_pre", "layer.0"),
        ("llava", "blocks.0.hook_resid_pre", "embed"),
        ("llava", "blocks.1.hook_resid_mid", "layer.1.mid"),
        ("llava", "blocks.1.hook_mlp_out", "layer.1.mlp"),
        ("llava", "blocks.1.mlp.hook_post", "layer.1.mlp_act"),
        ("llava", "layers.1", "layer.1"),
        ("llava", "embed_tokens", "embed"),
        ("llava", "language_model.model.layers.0.self_attn", "layer.0.attn"),
        ("llava", "layers.1.mlp.input", "layer.1.post_attention_layernorm"),
        ("llava", "vision_tower.encoder.layers.1", "vision.1"),
        ("gemma3", "model.layers.1.output", "layer.1"),
        ("gemma3", "blocks.1.hook_mlp_out", "layer.1.post_feedforward_layernorm"),
        ("gemma3", "model.layers.1.pre_feedforward_layernorm.output", "layer.1.pre_feedforward_layernorm"),
        ("gemma3", "layers.1.mlp.input", "layer.1.pre_feedforward_layernorm"),
    ],
)
def test_one_point_passes_and_the_others_name_it(catalogs, family, trained_on, point):
    found = refusals(catalogs[family], trained_on)
    assert [name for name, refusal in found.items() if refusal is None] == [point]
    advised = found["final"].partition("; tap ")[2].partition(",")[0]
    assert catalogs[family].bind([advised])[0].point.name == point
    assert "h=PATH@any" in found["final"]


@pytest.mark.parametrize("trained_on", ["blocks.1.ln2.hook_normalized", "blocks.7.hook_resid_post", "novel"])
def test_a_point_that_the_model_lacks_is_refused_everywhere(catalogs, trained_on):
    assert all("no point of this model" in text for text in refusals(catalogs["llava"], trained_on).values())


def test_a_block_alone_admits_all_of_its_points(catalogs):
    passing = {name for name, refusal in refusals(catalogs["llava"], "layer_1").items() if refusal is None}
    assert passing == {name for name in catalogs["llava"].points if name.startswith("layer.1")}


def test_a_plan_refuses_the_wrong_block_unless_it_is_overridden(model, tmp_path):
    weights = {"W_enc": torch.ones(256, 4), "b_enc": torch.ones(4), "b_dec": torch.ones(256)}
    path = write(tmp_path, weights, {"hook_name": "blocks.1.hook_resid_post"})

    def recorded(location, point):
        taps = [f"{point}:image+head[sae]+max"]
        plan = plan_engine(EngineSettings(model=model, heads={"sae": location}), taps, False, gpu=False)
        assert read_head("sae", str(plan.settings.heads["sae"])).shape().outputs == 4  # as a worker does
        return plan.info.catalog.recorded(taps, (), {})

    for point in ("layer.0", "layer.*", "layer.1.mlp"):
        with pytest.raises(BadRequestError, match=r"trained on blocks\.1\.hook_resid_post; tap layer\.1,"):
            recorded(path, point)
    assert recorded(path, "layer.-1") == recorded(f"{path}@any", "layer.0")
