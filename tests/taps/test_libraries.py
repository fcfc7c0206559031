"""Heads against the encoders of the libraries that saved them. `tests/run --full` installs those."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from vlmtap.errors import UsageError
from vlmtap.taps.heads import read_head

pytestmark = pytest.mark.full

SIZES = {"d_in": 24, "d_sae": 96}
ROWS = 3 * torch.randn(200, 24, generator=torch.Generator().manual_seed(1)) + 1
ROWS[0] = 0


def library(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "disabled")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        return pytest.importorskip(name, reason="install the dependency group `sae`")


@pytest.fixture(scope="module")
def lens():
    return library("sae_lens")


@torch.no_grad()
def randomised(module):
    generator = torch.Generator().manual_seed(0)
    for weight in module.parameters():
        weight.copy_(0.5 * torch.randn(weight.shape, generator=generator))
    return module


def build(lens, kind, **settings):
    config = getattr(lens, f"{kind}Config")(**SIZES, **settings)
    return randomised(getattr(lens, kind)(config))


def assert_encodes(path, expected):
    assert 0.01 < (expected != 0).float().mean() < 0.9
    torch.testing.assert_close(read_head("h", str(path))(ROWS), expected.detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("scaling", ["none", "layer_norm", "constant_norm_rescale"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *(
            (kind, {"apply_b_dec_to_input": centred} | own)
            for centred in (False, True)
            for kind, own in [
                ("StandardSAE", {}),
                ("GatedSAE", {}),
                ("JumpReLUSAE", {}),
                ("TopKSAE", {"k": 5}),
                ("TopKSAE", {"k": 70}),
                ("TopKSAE", {"k": 5, "rescale_acts_by_decoder_norm": True}),
            ]
        ),
        *(
            (kind, {"d_out": 10, "apply_b_dec_to_input": False})
            for kind in ("Transcoder", "SkipTranscoder", "JumpReLUTranscoder", "JumpReLUSkipTranscoder")
        ),
    ],
    ids=str,
)
def test_sae_lens(lens, tmp_path, kind, settings, scaling):
    sae = build(lens, kind, normalize_activations=scaling, **settings)
    sae.save_model(tmp_path)
    assert_encodes(tmp_path, sae.encode(ROWS))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Standard", {}),
        ("Gated", {}),
        ("JumpReLU", {}),
        ("TopK", {"k": 5}),
        ("BatchTopK", {"k": 5}),
        ("MatryoshkaBatchTopK", {"k": 5, "matryoshka_widths": [32, 96]}),
    ],
)
def test_what_sae_lens_saves_after_training(lens, tmp_path, kind, settings):
    sae = build(lens, f"{kind}TrainingSAE", **settings)
    if "Batch" in kind:
        sae.topk_threshold.fill_(2)
    sae.save_inference_model(tmp_path)
    assert_encodes(tmp_path, lens.SAE.load_from_disk(tmp_path).encode(ROWS))


def test_a_training_checkpoint_with_the_logarithm_of_its_threshold(lens, tmp_path):
    file, _ = build(lens, "JumpReLUTrainingSAE").save_model(tmp_path)
    weights = {
        name.replace("threshold", "log_threshold"): one.clone() for name, one in load_file(file).items()
    }
    save_file(weights, file)
    assert_encodes(tmp_path, lens.TrainingSAE.load_from_disk(tmp_path).encode(ROWS))


@pytest.mark.parametrize(
    "old",
    [
        {"normalize_activations": False},
        {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 5}},
        {"architecture": "topk", "activation_fn": "topk", "activation_fn_kwargs": {"k": 5}},
    ],
)
def test_a_config_from_before_version_6(lens, tmp_path, old):
    _, config = build(lens, "StandardSAE").save_model(tmp_path)
    config.write_text(json.dumps(SIZES | {"dtype": "float32"} | old))
    assert_encodes(tmp_path, lens.SAE.load_from_disk(tmp_path).encode(ROWS))


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("AbsTopKSAE", {"k": 5}, "abstopk"),
        ("MatchingPursuitSAE", {}, "matching_pursuit"),
        ("TemporalSAE", {"n_heads": 2, "bottleneck_factor": 4}, "temporal"),
        ("BatchTopKTrainingSAE", {"k": 5}, "save_inference_model"),
        ("StandardSAE", {"normalize_activations": "expected_average_only_in"}, "fold_activation_norm"),
        ("StandardSAE", {"normalize_activations": "covariance_whitening"}, "fold_activation_whitening"),
    ],
)
def test_what_cannot_be_followed_is_refused(lens, tmp_path, kind, settings, cause):
    build(lens, kind, **settings).save_model(tmp_path)
    with pytest.raises(UsageError, match=cause):
        read_head("h", str(tmp_path))


@pytest.mark.parametrize("release", [1, 2])
def test_gemma_scope_as_sae_lens_loads_it(lens, tmp_path, monkeypatch, release):
    loaders = lens.loading.pretrained_sae_loaders
    weights = build(lens, "JumpReLUSAE").state_dict()
    np.savez(tmp_path / "params.npz", **weights)
    save_file({name.lower(): value for name, value in weights.items()}, tmp_path / "params.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "jump_relu", "model_name": "gemma-3"}))
    # The loaders read only from the hub, so this folder stands in for it.
    monkeypatch.setattr(
        loaders, "hf_hub_download", lambda repo_id, filename, **_: tmp_path / filename.rpartition("/")[2]
    )
    monkeypatch.setattr(loaders, "get_safetensors_tensor_shapes", lambda *_: {"w_enc": (24, 96)})
    load, repository, folder, file = {
        1: (loaders.gemma_2_sae_huggingface_loader, "2b-pt-res", "layer_0/width_16k", "params.npz"),
        2: (loaders.gemma_3_sae_huggingface_loader, "2", "resid_post/layer_0", "params.safetensors"),
    }[release]
    config, state, _ = load(f"gemma-scope-{repository}", folder)
    sae = lens.SAE.from_dict(loaders.handle_config_defaulting(config | SIZES))
    sae.load_state_dict(state)
    assert_encodes(tmp_path / file, sae.encode(ROWS))


@pytest.mark.parametrize("k", [4, 48])
@pytest.mark.parametrize("activation", ["topk", "groupmax"])
@pytest.mark.parametrize("settings", [{}, {"transcode": True, "skip_connection": True}])
def test_sparsify(tmp_path, k, activation, settings):
    sparsify = library("sparsify")
    config = sparsify.SparseCoderConfig(activation=activation, expansion_factor=4, k=k, **settings)
    coder = randomised(sparsify.SparseCoder(24, config))
    coder.save_to_disk(tmp_path)
    values, columns, _ = coder.encode(ROWS)
    assert_encodes(tmp_path, torch.zeros(len(ROWS), 96).scatter(1, columns, values))
